"""The language model: loading and saving it, its family, its adapter and its memory."""
