"""Autotuned kernels inside a `kernel_op`."""

from functools import partial

import pytest
import torch
import triton
from gallery import autotuned, product
from gallery.plain import add_kernel
from support import DEVICE, Calling, randn
from support.scaling import path, scale_kernel, scaled
from torch import Tensor

import tilewright as tw
from tilewright.custom.kernel_op import launch_code
from tilewright.custom.kernel_op.interception import Interceptor

pytestmark = pytest.mark.quick


def autotuning_in_the_interpreter(read_only):
    return Interceptor(launch_code._interpret, partial(launch_code._autotune, read_only))


def test_timing_an_autotuners_configs_repeats_no_write():
    timed = []
    configs = [triton.Config({"BLOCK": 8}), triton.Config({"BLOCK": 16})]
    kernel = triton.autotune(configs, ["n"], do_bench=lambda run, quantiles: timed.append(run()) or [1.0])(add_kernel)
    x, y = torch.zeros(16)[4:12], torch.ones(8)
    for calls in (1, 2):
        with autotuning_in_the_interpreter([y]):
            kernel[(1,)](x, y, x, 8)
        assert (x.tolist(), len(timed)) == ([calls] * 8, 2)


def test_launch_code_sees_the_config_of_its_own_launch():
    configs = [triton.Config({"BLOCK": 8}), triton.Config({"BLOCK": 16})]
    prune = {"early_config_prune": lambda configs, args, **_: [c for c in configs if c.kwargs["BLOCK"] == args["n"]]}
    kernel = triton.autotune(configs, ["n"], prune, do_bench=lambda run, quantiles: [1.0])(scale_kernel)

    @tw.kernel_op
    def by_block(x: Tensor) -> Tensor:
        kernel[(1,)](x, torch.empty_like(x), x.numel(), 1)
        return scaled(x, kernel.best_config.kwargs["BLOCK"])

    assert torch.export.export(Calling(by_block), (randn(8),))
    assert [by_block(torch.ones(n, device=DEVICE))[0].item() for n in (8, 16, 8)] == [8, 16, 8]
    with autotuning_in_the_interpreter([]):
        for n in (8, 16, 8):
            kernel[(1,)](torch.ones(n), torch.ones(n), n, 1)
            assert kernel.best_config.kwargs["BLOCK"] == n


@pytest.mark.gpu
def test_an_autotuner_is_replayed_once_settled_and_is_not_timed_in_a_capture():
    autotuned.double_kernel.cache.clear()
    x, graph = torch.ones(4099, device=DEVICE), torch.cuda.CUDAGraph()
    first = autotuned.double_kernel.configs[0].all_kwargs()
    autotuned.double_kernel.fn[(17,)](x, n=4099, **first)  # Triton loads it outside the capture
    with torch.cuda.graph(graph):
        autotuned.double_in_place(x)
    graph.replay()
    assert not autotuned.double_kernel.cache and (x == 4).all()
    autotuned.double_in_place(x)
    assert (x == 8).all() and path() == ["an autotuner has yet to time its configs"]
    autotuned.double_in_place(x)
    assert (x == 16).all() and path() == ["replayed"]


def test_compiling_passes_over_a_config_that_does_not_fit():
    configs = [triton.Config({"SIDE": 16, "DEPTH": 16}), triton.Config({"SIDE": 32, "DEPTH": 32})]
    kernel = triton.autotune(configs, [])(product.matmul_kernel)

    @tw.kernel_op(mutates="out")
    def square(x: Tensor, out: Tensor) -> None:
        kernel[(1, 1)](x, x, out, 16, 16, 16, x.stride(), x.stride())

    x = torch.empty(16, 16, dtype=torch.float16)
    small, large = tw.compile(square, x, x, target="sm90")
    assert small.shared_bytes < large.shared_bytes
    (kept,) = tw.compile(square, x, x, target=tw.target("sm90").changed(shared_bytes=small.shared_bytes))
    assert kept.binary == small.binary
    with pytest.raises(RuntimeError, match="bytes of shared memory"):
        tw.compile(square, x, x, target=tw.target("sm90").changed(shared_bytes=1))
