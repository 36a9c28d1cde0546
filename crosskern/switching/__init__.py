"""`accelerate`: switch other libraries' layers to the kernels, in place."""

import logging
import warnings
from typing import TypeVar

from torch import nn

from crosskern import backends
from crosskern.switching import classes, libraries

Model = TypeVar("Model", bound=nn.Module)

logger = logging.getLogger("crosskern")


def accelerate(model: Model, *, backend: str = "auto") -> Model:
    """Switch every vector Cross, AFM and FM layer of a supported library to the kernels.

    The model keeps its Parameter objects, `state_dict` keys and hooks. What was switched, and what
    was left and why, is logged at INFO level to the "crosskern" logger.

    Args:
        model: a whole model or a bare layer. It is changed in place.
        backend: as in `crosskern.functional`.

    Returns:
        `model`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but is a {type(model).__name__}")
    backends.check_name(backend)

    any_switched, left = False, []
    for name, layer in model.named_modules():
        label = f"{name or 'the model'} ({type(layer).__name__})"
        if isinstance(layer, classes.Switched):
            any_switched = True
        elif reason := _why_left(layer):
            logger.info("left %s: %s", label, reason)
            left.append(f"\n  left {label}: {reason}")
        elif libraries.find(type(layer)):
            layer.__class__ = classes.switched_class(layer.__class__, backend)
            logger.info("switched %s", label)
            any_switched = True
    if not any_switched:
        warnings.warn(
            f"crosskern.accelerate found nothing to switch in this {type(model).__name__}. It "
            f"knows the vector Cross, AFM and FM layers of {libraries.NAMES}.{''.join(left)}",
            stacklevel=2,
        )
    return model


def _why_left(layer: nn.Module) -> str | None:
    """None for a layer that can be switched, and for one that is no concern of ours."""
    found = libraries.find(type(layer))
    if found is None:
        return libraries.look_alike(type(layer))
    base, layout = found
    for method in "forward", layout.method, *layout.helpers:
        own = method in vars(layer) or getattr(type(layer), method) is not getattr(base, method)
        if own or getattr(base, method).__module__ != base.__module__:
            return f"it has its own {method}"
    return layout.why_not(layer)
