"""Messages to token ids and back: the renderer, the chat template and the parsers."""
