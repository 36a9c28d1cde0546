"""Each way to install, in a new environment outside the checkout. `make test-installs` runs all.

The quick ones borrow the torch that is running. The others download theirs: several GB each.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from tests.native import ROOT

downloads = pytest.mark.on_request
pytestmark = pytest.mark.xdist_group("installs")


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        command, cwd=cwd, env=environment | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


class Environment:
    def __init__(self, folder):
        self.folder = folder
        run(sys.executable, "-m", "venv", folder, cwd=folder.parent)

    def python(self, *arguments, **variables):
        return run(self.folder / "bin/python", *arguments, cwd=self.folder, **variables)

    def install(self, *arguments, **variables):
        return self.python("-m", "pip", "install", "--no-compile", *arguments, **variables)

    def borrow_torch(self):
        """As a plain path, which leaves out the editable install that a .pth file there makes."""
        self.python("-m", "pip", "uninstall", "--yes", "setuptools")
        (packages,) = self.folder.glob("lib/*/site-packages")
        paths = [path for path in sys.path if path.endswith("-packages")]
        (packages / "borrowed.pth").write_text("\n".join([sysconfig.get_path("purelib"), *paths]))

    def demo(self, backend="cpp"):
        found = self.python("-c", "import crosskern; print(crosskern.__file__)").stdout
        assert found.startswith(str(self.folder))
        demo = self.python("-m", "crosskern")
        assert f"CPU: back end {backend}" in demo.stdout
        assert demo.stdout.count(" ok\n") >= 4
        return demo


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path / "environment")
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the working tree's files, with nothing built."""
    folder = tmp_path_factory.mktemp("source")
    listed = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.stdout.splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    author = "-c", "user.name=test", "-c", "user.email=test@localhost"
    for command in ["init"], ["add", "."], [*author, "commit", "--message=Copy"]:
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def sdist(source):
    run(
        sys.executable, "-c", "import setuptools.build_meta as m; m.build_sdist('dist')", cwd=source
    )
    return next(source.glob("dist/*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(sdist, request):
    """From the sdist, which must therefore hold every source file."""
    options = "--no-build-isolation", "--no-deps", "--no-cache-dir"
    quick = {} if request.config.getoption("--all") else {"CROSSKERN_CUDA": "0"}
    run(sys.executable, "-m", "pip", "wheel", *options, sdist, cwd=sdist.parent, **quick)
    return next(sdist.parent.glob("*.whl"))


@pytest.mark.slow
def test_a_wheel(environment, wheel):
    assert "-abi3-" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = archive.read(next(name for name in names if name.endswith("METADATA"))).decode()
    assert "crosskern/py.typed" in names
    assert all(name.startswith("crosskern") for name in names)
    needed = [line for line in metadata.splitlines() if "Requires-Dist" in line and ";" not in line]
    assert needed == ["Requires-Dist: torch>=2.11"]
    environment.borrow_torch()
    environment.install("--ignore-installed", "--no-deps", wheel)
    environment.demo()


def test_with_no_compiler_it_installs_and_warns_once_with_the_fix(environment, sdist):
    environment.borrow_torch()
    options = "--no-build-isolation", "--ignore-installed", "--no-deps", "--no-cache-dir"
    environment.install(*options, sdist, PATH=str(environment.folder / "bin"))
    warnings = environment.demo("reference").stderr
    assert warnings.count("crosskern is using plain PyTorch") == 1
    assert "Install a C++17 compiler" in warnings


@downloads
@pytest.mark.parametrize("version", ["2.11.*", "2.13.*", "2.14.*"])
def test_the_one_wheel_under_each_torch(environment, wheel, version):
    environment.install(f"torch=={version}", wheel)
    environment.demo()
    if shutil.which("nvcc"):
        environment.python("-c", _CUDA_LIBRARY_LOADS)


_CUDA_LIBRARY_LOADS = """
import torch
from crosskern.backends import cuda

if torch.version.cuda:
    assert cuda.problem("cuda") is None, cuda.problem("cuda")
    for operator in cuda.operators:
        assert operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CUDA), operator
else:
    assert "is not a CUDA build" in cuda.problem("cuda")
"""


@downloads
@pytest.mark.parametrize("form", ["folder", "sdist", "git"])
def test_plain_pip_with_build_isolation(environment, source, sdist, form):
    target = {"folder": source, "sdist": sdist, "git": f"git+{source.as_uri()}"}[form]
    environment.install(target, **({} if form == "folder" else {"CROSSKERN_CUDA": "0"}))
    environment.demo()
    if form == "folder" and shutil.which("nvcc"):
        environment.python("-c", _CUDA_LIBRARY_LOADS)
