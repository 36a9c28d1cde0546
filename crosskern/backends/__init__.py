"""Which kernels serve a call.

A back end is a module with `operators` (see `crosskern._operators`) and `problem(device_type)`.
"""

import warnings

from crosskern._operators import Operators
from crosskern.backends import cpp, cuda, triton

_MODULES = {"cpp": cpp, "triton": triton, "cuda": cuda}
NAMES = ("auto", *_MODULES, "reference")
OPERATORS: dict[str, Operators] = {name: module.operators for name, module in _MODULES.items()}

# What "auto" takes on each type of device. Any other device gets the reference.
# "cuda" is opt-in until a card has shown it right, and faster than "triton".
_PREFERRED = {"cpu": "cpp", "cuda": "triton"}

_resolved: dict[tuple[str, str], str] = {}


def check_name(backend: str) -> None:
    if backend not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(NAMES)}, but is {backend!r}")


def resolve(backend: str, device_type: str) -> str:
    """The back end that `backend` stands for on a type of device. A named one runs or raises."""
    try:
        return _resolved[backend, device_type]
    except (KeyError, TypeError):
        pass
    check_name(backend)
    name = _PREFERRED.get(device_type, "reference") if backend == "auto" else backend
    if name != "reference" and (problem := _MODULES[name].problem(device_type)):
        if backend != "auto":
            raise RuntimeError(f"backend={backend!r} cannot run, as {problem}")
        warnings.warn(
            f"crosskern is using plain PyTorch, which is slower, as {problem}",
            RuntimeWarning,
            stacklevel=4,
        )
        name = "reference"
    _resolved[backend, device_type] = name
    return name


# torch.compile calls it once and keeps the answer. This is all that
# torch.compiler.assume_constant_result does, less an import of the compiler that takes seconds.
resolve._dynamo_marked_constant = True  # type: ignore[attr-defined]
