"""Builds the kernels. If that fails, the package still installs, and says why when it is used."""

import os
import sys
from pathlib import Path

from setuptools import Extension, setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

# The stable ABI of torch 2.10: one build loads under every later torch.
FLAGS = [
    "-DTORCH_TARGET_VERSION=0x020a000000000000",
    "-O3",
    "-g0",
    "-ffp-contract=fast",
    "-fvisibility=hidden",
    "-Wall",
    "-Wno-uninitialized" if sys.platform == "darwin" else "-Wno-maybe-uninitialized",
]
SANITIZERS = os.environ.get("CROSSKERN_SANITIZE")
SANITIZER_FLAGS = (
    [f"-fsanitize={SANITIZERS}", "-fno-sanitize-recover=all", "-O1", "-g1"] if SANITIZERS else []
)


def files(*patterns: str) -> list[str]:
    return sorted(path.as_posix() for pattern in patterns for path in Path("csrc").glob(pattern))


class OptionalBuild(BuildExtension):
    """Torch's builder ignores `Extension(optional=True)`, so each library's failure is caught."""

    def build_extensions(self) -> None:
        libraries = self.extensions
        for library in libraries:
            target = Path(self.get_ext_fullpath(library.name))
            self.extensions = [library]
            self.error_file(library).unlink(missing_ok=True)
            try:
                super().build_extensions()
            except Exception as error:
                self.warn(f"{library.name} was not built: {error}")
                target.unlink(missing_ok=True)
                target.parent.mkdir(parents=True, exist_ok=True)
                self.error_file(library).write_text(f"{error} (`pip install -v` shows the log)")
        self.extensions = libraries

    def copy_extensions_to_source(self) -> None:
        """An editable install must keep neither a stale library nor a stale error."""
        for library in self.extensions:
            for built in (
                Path(self.build_lib, self.get_ext_filename(library.name)),
                self.error_file(library),
            ):
                source = Path("crosskern", built.name)
                source.unlink(missing_ok=True)
                if built.exists():
                    self.copy_file(str(built), str(source))

    def error_file(self, library: Extension) -> Path:
        return Path(self.build_lib, *library.name.split(".")).with_suffix(".error")


cpu = CppExtension(
    "crosskern._cpu",
    sources=files("operators/*.cpp", "cpu/*.cpp"),
    depends=files("**/*.h"),
    extra_compile_args={"cxx": FLAGS + SANITIZER_FLAGS},
    extra_link_args=SANITIZER_FLAGS,
    py_limited_api=True,
    optional=True,
)

setup(
    ext_modules=[cpu],
    cmdclass={"build_ext": OptionalBuild},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
