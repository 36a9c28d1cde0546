"""DDP and FSDP2 on two gloo processes over loopback, through the example."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[1] / "examples" / "distributed.py"


def losses(processes, *options):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = ["--master-addr=127.0.0.1", f"--master-port={port}", f"--nproc-per-node={processes}"]
    run = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launcher, EXAMPLE, *options],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.returncode == 0, run.stderr
    return [float(loss) for loss in re.findall(r"loss (\S+)", run.stdout)]


@pytest.fixture(scope="module")
def one_process():
    found = losses(1)
    assert found[-1] < found[0] / 2
    return found


@pytest.mark.parametrize("options", [[], ["--fsdp"]], ids=["DDP", "FSDP2"])
def test_two_processes_match_one(one_process, options):
    assert losses(2, *options) == pytest.approx(one_process, rel=1e-3, abs=2e-6)
