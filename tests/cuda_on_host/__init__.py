"""Builds csrc/cuda for the host, on a stand-in for blocks, barriers, shared memory and shuffles.

It is only a test aid. With LIBRARY_VARIABLE set, `tests.targets` runs the shared suite on it.
"""

from pathlib import Path

from torch.utils import cpp_extension

from tests import native

HERE = Path(__file__).parent
LIBRARY_VARIABLE = "CROSSKERN_TEST_CUDA_ON_HOST"


def build(**replacements: Path) -> Path:
    """`replacements` gives other files for some of the kernels, by name."""
    kernels = [replacements.get(path.stem, path) for path in native.CSRC.glob("cuda/*.cu")]
    others = [*HERE.glob("*.cpp"), *native.CSRC.glob("operators/*.cpp")]
    includes = [HERE, native.CSRC, native.CSRC / "cuda", *cpp_extension.include_paths()]
    flags = [
        *(f"-I{folder}" for folder in includes),
        "-DTORCH_TARGET_VERSION=0x020a000000000000",
        *("-O1", "-g1", "-fPIC", "-fno-strict-aliasing", "-fvisibility=hidden"),
        *("-fsanitize=address,undefined", "-fno-sanitize-recover=all"),
    ]
    libraries = [f"-L{cpp_extension.library_paths()[0]}", "-ltorch_cpu", "-shared"]
    sources = [*kernels, *others, native.CSRC / "cuda/dispatch.cpp"]
    return native.build("g++", sources, flags, libraries)
