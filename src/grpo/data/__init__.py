"""The user's data as rows, the held-out split, and the order in which training sees the rows."""

from grpo.data.identity import fingerprint, prompt_key
from grpo.data.selection import hold_out
from grpo.data.sources import absolute_source, read_rows

__all__ = ["absolute_source", "fingerprint", "hold_out", "prompt_key", "read_rows"]
