"""Builds the kernels. If that fails, the package still installs, and says why when it is used."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from torch.utils import cpp_extension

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
NVCC_FLAGS = [
    "-std=c++17",
    "-O3",
    "--expt-relaxed-constexpr",
    "-Xcompiler=-fPIC,-fvisibility=hidden",
]
# Code for sm_80 runs on every 8.x card, and later cards compile the PTX.
DEFAULT_CARDS = "8.0 9.0+PTX"


def files(*patterns: str) -> list[str]:
    return sorted(path.as_posix() for pattern in patterns for path in Path("csrc").glob(pattern))


def card_flags() -> list[str]:
    os.environ["TORCH_CUDA_ARCH_LIST"] = cards = os.getenv("TORCH_CUDA_ARCH_LIST") or DEFAULT_CARDS
    flags = [f for f in cpp_extension._get_cuda_arch_flags() if not re.search(r"_[1-7]\d\b", f)]
    if not flags:
        raise RuntimeError(f"TORCH_CUDA_ARCH_LIST is {cards!r}, and 8.0 or later is needed")
    return flags


def compile_cuda_kernels(library: Extension, folder: Path) -> None:
    """Torch's builder would need a CUDA build of torch, and of nvcc's own version."""
    if os.getenv("CROSSKERN_CUDA") == "0":
        raise RuntimeError("CROSSKERN_CUDA was 0")
    home = os.getenv("CUDA_HOME")
    folders = [f"{home}/bin"] if home else [*os.get_exec_path(), "/usr/local/cuda/bin"]
    nvcc = shutil.which("nvcc", path=os.pathsep.join(folders))
    if nvcc is None:
        raise RuntimeError("nvcc was not found")
    command = [nvcc, *NVCC_FLAGS, *card_flags()]

    def compiled(source: str) -> str:
        target = folder / Path(source).with_suffix(".o").name
        subprocess.run([*command, "-c", source, "-o", target], check=True)
        return str(target)

    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        library.extra_objects = list(pool.map(compiled, files("cuda/*.cu")))
    library.depends += library.extra_objects
    # nvcc knows where its runtime is, however it was installed.
    plan = subprocess.run([nvcc, "--dryrun", "a.o"], capture_output=True, text=True).stderr
    library.library_dirs += re.findall(r'"-L([^"]+)"', plan)


class OptionalBuild(cpp_extension.BuildExtension):
    """Torch's builder ignores `Extension(optional=True)`, so each library's failure is caught."""

    def build_extensions(self) -> None:
        libraries = self.extensions
        for library in libraries:
            target = Path(self.get_ext_fullpath(library.name))
            self.extensions = [library]
            self.error_file(library).unlink(missing_ok=True)
            try:
                if library is cuda:
                    compile_cuda_kernels(library, Path(self.build_temp, "nvcc"))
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


def extension(name: str, *link_flags: str) -> Extension:
    return cpp_extension.CppExtension(
        f"crosskern._{name}",
        sources=files("operators/*.cpp", f"{name}/*.cpp"),
        depends=files("**/*.h"),
        extra_compile_args={"cxx": FLAGS + SANITIZER_FLAGS},
        extra_link_args=[*SANITIZER_FLAGS, *link_flags],
        py_limited_api=True,
        optional=True,
    )


# The current stream comes from libtorch_cuda, which a CUDA torch's libtorch brings with it.
cuda = extension("cuda", "-lcudart_static", "-ldl", "-lrt", "-Wl,--no-as-needed", "-ltorch")

setup(
    ext_modules=[extension("cpu"), cuda],
    cmdclass={"build_ext": OptionalBuild},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
