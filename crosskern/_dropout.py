"""Attention dropout as a hash of (seed, row, pair), which any back end can draw and replay.

`csrc/maths.h` has the same hash.
"""

import torch
from torch import Tensor

_LOW_32 = 0xFFFFFFFF
DRAW_BITS = 24


def draw_seed(p: float, device: torch.device) -> Tensor | None:
    """One number from torch's generator, left on the device so that CUDA graphs can replay it."""
    return torch.randint(2**62, (), device=device) if p > 0 else None


def threshold(p: float) -> int:
    """A pair is kept if its draw is at least this."""
    return int(p * 2**DRAW_BITS)


def scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def _mix(x: Tensor) -> Tensor:
    # Constants from Chris Wellons's hash-prospector. Being under 2**31, they cannot overflow int64.
    x = x & _LOW_32
    x = (x ^ (x >> 16)) * 0x21F0AAAD & _LOW_32
    x = (x ^ (x >> 15)) * 0x735A2D97 & _LOW_32
    return x ^ (x >> 15)


def apply(attention: Tensor, seed: Tensor, p: float) -> Tensor:
    index = torch.arange(attention.numel(), device=attention.device).view(attention.shape)
    draw = _mix(_mix(index + seed) ^ ((index >> 32) + (seed >> 32))) >> (32 - DRAW_BITS)
    return attention * (draw >= threshold(p)) * scale(p)
