import sanitize_kernels
from support import DryDevice, standing_in

from tilewright.targets import SM90


def test_the_cases_launch_every_kernel_of_the_package(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["sanitize_kernels.py"])
    monkeypatch.setattr("os.environ", dict(sanitize_kernels.os.environ))  # so that the allocator is left as it is
    with standing_in(DryDevice(SM90)):
        assert not sanitize_kernels.main(), capsys.readouterr().out
