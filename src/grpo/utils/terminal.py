"""Text that is safe to print. It is apart from display.py, since `grpo check` lacks rich."""


def printable(text: str) -> str:
    """Control characters are spelled out, so that no text can command the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
