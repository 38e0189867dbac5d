"""The switch beside autograd, autocast, threads, streams, graphs and torch.compile."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from support import DEVICE, current_device, ours, randn, run_ours, served, standing_in, tensor
from support.compare import assert_agrees

import tilewright as tw
from tilewright.runtime.device import Device


def test_autograd_to_the_second_order():
    x = tensor([1.0, 2.0]).requires_grad_()

    def second_derivative():
        (first,) = torch.autograd.grad((x * x * x).sum(), x, create_graph=True)
        return torch.autograd.grad(first.sum(), x)[0]

    assert served(second_derivative).tolist() == [6, 12]


def test_autograd_notices_a_saved_tensor_changing():
    with ours():
        y = randn(4).requires_grad_().exp()
        y.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()
    assert "mul_.Tensor" in tw.report().ran


def test_autocast():
    x, weight = randn(4, 16), randn(8, 16)

    @torch.autocast(DEVICE, torch.bfloat16)
    def forward():
        hidden = F.linear(x, weight).relu()
        return hidden, hidden.exp2() + 1.0, hidden * x[:, :8]

    assert_agrees(served(forward), forward())
    assert tw.report().ran["_to_copy"] >= 2


def test_inference_mode():
    with torch.inference_mode():
        x = tensor([1.0, -2.0])
        result = served(lambda: (x * 2).relu_())
    assert result.is_inference() and result.tolist() == [2, 0]


def test_vmap_and_forward_mode():
    x = randn(3, 5)
    for transform in (torch.vmap, torch.func.jacfwd):
        function = transform(lambda x: x.sin() * x)
        torch.testing.assert_close(served(function, x), function(x))


def test_sparse_and_meta_tensors_are_untouched():
    sparse, meta = torch.eye(3, device=DEVICE).to_sparse(), torch.empty(3, device="meta")
    with ours():
        assert (sparse * 2).to_dense().tolist() == [[2, 0, 0], [0, 2, 0], [0, 0, 2]]
        assert torch.zeros(3, layout=torch.sparse_coo, device=DEVICE).is_sparse
        assert (meta + 1).is_meta and torch.ones_like(sparse.values(), device="meta").is_meta


def test_threads_that_all_miss_at_once():
    x = torch.arange(64.0, device=DEVICE)

    def work(number):
        return all((x[:length] * number).tolist() == [i * number for i in range(length)] for length in range(1, 20))

    device = current_device()
    with standing_in(Device(device.target, 0, device._cuda_driver)), ours(), ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(8)))
        assert (tw.report().ran, tw.report().compiles) == ({"mul.Tensor": 8 * 19}, 1)


def test_switching_while_other_threads_compute():
    x = tensor([1.0, 2.0])
    with ThreadPoolExecutor(2) as threads:
        with ours(include="add"):
            x + x
            results = [threads.submit(lambda: {tuple((x + x).tolist()) for _ in range(300)}) for _ in range(2)]
        while not all(result.done() for result in results):
            with ours(include="add"):
                pass
    assert [result.result() for result in results] == [{(2, 4)}] * 2
    assert tw.report().ran


def test_a_miss_inside_a_compiled_region_is_not_traced():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    x = randn(5, 13)
    result = served(torch.compile(lambda x: x.sin() * 3, backend=backend, fullgraph=True), x)
    torch.testing.assert_close(result, x.sin() * 3)
    assert len(graphs) == 1


@pytest.mark.gpu
def test_a_side_stream_orders_the_launch():
    x, side = torch.zeros(1024, device="cuda"), torch.cuda.Stream()
    served(x.add, 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)
        x.fill_(5)
        result = served(x.add, 1)
    side.synchronize()
    assert (result == 6).all()


@pytest.mark.gpu
def test_graph_capture_with_a_compile_inside():
    x, bias, graph = randn(8, 64), randn(64), torch.cuda.CUDAGraph()
    device = current_device()
    with standing_in(Device(device.target, 0, device._cuda_driver)), ours():
        with torch.cuda.graph(graph):
            result = (x + bias) * torch.full_like(x, 2.0)
        assert {"add.Tensor", "full_like", "mul.Tensor"} <= set(tw.report().ran)
    x.copy_(randn(8, 64))
    graph.replay()
    assert torch.equal(result, (x + bias) * 2)


@pytest.mark.gpu
@pytest.mark.parametrize("exclude", [None, "mm"])
def test_kernels_that_start_early_still_see_what_came_before(exclude):
    """Long and short kernels, ours and cuBLAS's, each reading the last one's result through reused memory."""
    x, identity = torch.zeros(4096, 1024, device="cuda"), torch.eye(1024, device="cuda")

    def chain(x):
        for step in range(100):
            x = x + (x[-1, -8:].mean() - step + 1) * (x.sum(0).amin() == 4096 * step)
            x = x.flip(0) if step % 3 else x @ identity
        return x

    with ours(exclude=exclude):
        eager = chain(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = chain(x)
    graph.replay()
    assert (eager == 100).all() and (replayed == 100).all()
    assert "flip" in tw.report().ran and ("mm" in tw.report().ran) == (not exclude)


@pytest.mark.gpu
def test_tritons_own_launcher():
    x, y = randn(300, 400, dtype=torch.bfloat16), randn(400, 300, dtype=torch.float64).t()

    def calls():
        return x * 0.5, x + y, y * 0.1, (x > 0) | True, x.long() + 2**40, torch.arange(9, device="cuda")

    with standing_in(Device(current_device().target, 0, cuda_driver=None)):
        assert_agrees(served(calls), calls())


@pytest.mark.gpu
def test_copies_between_host_and_device_are_pytorchs():
    host = torch.arange(4.0)
    result, report = run_ours(lambda: host.cuda().cpu() + host[1].cuda().cpu())
    assert result.tolist() == [1, 2, 3, 4] and not report.ran


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_a_device_that_is_not_current():
    x = torch.ones(1000, device="cuda:1")
    result = served(lambda: x + torch.ones_like(x))
    assert (result.device, torch.cuda.current_device()) == (x.device, 0) and (result == 2).all()


@pytest.mark.gpu
def test_a_green_context_confines_our_kernels():
    from torch.cuda.green_contexts import GreenContext

    @tw.kernel_op
    def sm_ids(like: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(like)
        write_sm_id[(like.numel(),)](out)
        return out

    like = torch.zeros(2**16, dtype=torch.int32, device="cuda")
    everywhere = len(set(sm_ids(like).tolist()))
    context = GreenContext.create(num_sms=16, device_id=0)
    context.set_context()
    try:
        confined = len(set(sm_ids(like).tolist()))
        assert not tw.report().declined
        assert served(torch.add, like, 7).tolist() == [7] * 2**16
    finally:
        context.pop_context()
    assert confined <= 16 < everywhere


@triton.jit
def write_sm_id(out):
    sm = tl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r", [], tl.int32, is_pure=False, pack=1)
    tl.store(out + tl.program_id(0), sm)
