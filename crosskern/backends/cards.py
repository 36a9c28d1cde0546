"""Which GPUs the kernels support."""

import torch

_LEAST_CAPABILITY = (8, 0)


def problem() -> str | None:
    if torch.version.hip:
        return "its GPU kernels do not support ROCm"
    cards = range(torch.cuda.device_count())
    if any(torch.cuda.get_device_capability(card) < _LEAST_CAPABILITY for card in cards):
        return "its GPU kernels need every visible card to have compute capability 8.0 or more"
    return None
