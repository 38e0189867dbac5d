"""Every check runs in one job, since starting the processes costs more than the checks."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(("backend", "ranks"), [("gloo", 2), pytest.param("nccl", 1, marks=pytest.mark.gpu)])
def test_a_job_agrees_with_one_process(tmp_path, request, backend, ranks):
    (torchrun := tmp_path / "torchrun.py").write_text("from torch.distributed.run import main\nmain()")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        *(sys.executable, "-m", "tilewright", "run", "--exclude", "neg", *["--device=cpu"] * (backend == "gloo")),
        *(torchrun, f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"),
        *(Path(__file__).with_name("rank.py"), backend),
        *["slow"] * (backend == "nccl" or request.config.getoption("--every-sample")),
    ]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    environment = os.environ | loopback | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    print(result.stdout, result.stderr)
    assert (result.returncode, result.stdout.count("finished")) == (0, ranks)
