import sanitize_kernels
from support import DryDevice, standing_in

from tilewright.targets import SM90


def test_the_cases_launch_every_kernel_of_the_package(capsys):
    with standing_in(DryDevice(SM90)):
        assert not sanitize_kernels.main([]), capsys.readouterr().out
