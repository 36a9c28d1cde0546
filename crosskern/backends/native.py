"""Loads a library that setup.py built. It registers its kernels as it loads."""

import ctypes
from pathlib import Path


def load(name: str, kernels: str, compiler: str) -> ctypes.CDLL | str:
    """The library, or else why there is none and what to do about it."""
    path = Path(__file__).parents[1] / f"{name}.abi3.so"
    fix = (
        f"Install {compiler}, then reinstall crosskern from its source folder with "
        "`pip install --no-build-isolation --force-reinstall --no-deps .`"
    )
    if not path.exists():
        log = path.with_name(f"{name}.error")
        cause = f": {log.read_text(errors='replace').strip()}" if log.exists() else ""
        return f"its {kernels} kernels were not built{cause}. {fix}"
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        return f"its {kernels} kernels did not load: {error}. {fix}"
