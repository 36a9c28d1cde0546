"""The C++ kernels for CPUs."""

import contextlib
import ctypes
import itertools
from collections.abc import Iterator

from crosskern import _operators
from crosskern.backends import native

operators = _operators.define("crosskern")

_library = native.load("_cpu", "C++", "a C++17 compiler (GCC or Clang)")


def problem(device_type: str) -> str | None:
    """Why these kernels cannot run on a type of device, if they cannot."""
    if device_type != "cpu":
        return f"it takes CPU tensors, and these are on {device_type}"
    return _library if isinstance(_library, str) else None


def _loaded() -> ctypes.CDLL:
    if isinstance(_library, str):
        raise RuntimeError(f"crosskern has no instruction set to offer, as {_library}")
    _library.crosskern_instruction_set_name.restype = ctypes.c_char_p
    return _library


def instruction_sets() -> list[str]:
    """Those that this CPU can run, fastest first."""
    names = (
        _loaded().crosskern_instruction_set_name(ctypes.c_size_t(i)) for i in itertools.count()
    )
    return [name.decode() for name in itertools.takewhile(bool, names)]


def instruction_set() -> str:
    """The one in use."""
    return instruction_sets()[_loaded().crosskern_selected_instruction_set()]


@contextlib.contextmanager
def use_instruction_set(name: str) -> Iterator[None]:
    """Run the whole process's kernels on one instruction set, to test or time it."""
    names, before = instruction_sets(), instruction_set()
    if name not in names:
        raise ValueError(f"name must be one of {names} on this CPU, but is {name!r}")
    _loaded().crosskern_select_instruction_set(ctypes.c_size_t(names.index(name)))
    try:
        yield
    finally:
        _loaded().crosskern_select_instruction_set(ctypes.c_size_t(names.index(before)))
