"""The tokens that a grammar allowed, as `Turn.masks` stores them, applied to logits."""

import zlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

EXCLUDED = -1e30  # its probability is 0. With -inf, an entropy would be 0 * -inf.


def mask_logits(logits: Tensor, masks: Sequence[bytes | None]) -> Tensor:
    """[R, V], in place. A row whose mask is None stays free."""
    allowed = np.ones(logits.shape, bool)
    for row, mask in zip(allowed, masks, strict=True):
        if mask:
            bits = np.frombuffer(zlib.decompress(mask), np.uint8)
            row[:] = np.unpackbits(bits, count=len(row), bitorder="little")
    return logits.masked_fill_(torch.from_numpy(~allowed).to(logits.device), EXCLUDED)
