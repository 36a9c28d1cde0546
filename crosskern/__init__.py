"""Fused kernels for the Cross layer, AFM attention pooling and FM pooling."""

from crosskern import functional, models, reference
from crosskern.modules import AFMPool, Cross, CrossNet, FMPool
from crosskern.switching import accelerate

__version__ = "0.1.0"

__all__ = [
    "AFMPool",
    "Cross",
    "CrossNet",
    "FMPool",
    "accelerate",
    "functional",
    "models",
    "reference",
]
