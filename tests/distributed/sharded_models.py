"""A rank's checks of PyTorch's wrappers: a training step under each, against stock PyTorch in one process."""

import copy

import torch
import torch.distributed as dist
from support.moe_models import tiny_model
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tilewright as tw

RANK, SIZE = dist.get_rank(), dist.get_world_size()
DEVICE = "cuda" if dist.get_backend() == "nccl" else "cpu"
MESH = init_device_mesh(DEVICE, (SIZE,))


def _step(model, loss_of, batch):
    """The gradients, and the weights after them."""
    loss_of(model, batch).backward()
    found = [_whole(parameter.grad) for parameter in model.parameters()]
    foreach = len(set(map(type, model.parameters()))) == 1  # PyTorch refuses a list of both plain tensors and DTensors
    torch.optim.SGD(model.parameters(), lr=0.5, foreach=foreach).step()
    return found + [_whole(parameter) for parameter in model.parameters()]


def _whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def _compare(model, loss_of, batch, wrap, own_batch):
    """Returns the overloads that ran."""
    model, batch, own_batch = model.to(DEVICE), batch.to(DEVICE), own_batch.to(DEVICE)
    expected = _step(copy.deepcopy(model), loss_of, batch)
    tw.report(reset=True)
    with tw.enabled("all", device=DEVICE):
        found = _step(wrap(model), loss_of, own_batch)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    return set(tw.report().ran)


def _compare_mlp(wrap, splits_batch=True):
    torch.manual_seed(0)
    model, batch = nn.Sequential(nn.Linear(16, 32), nn.SiLU(), nn.Linear(32, 16)), torch.randn(2 * SIZE, 16)
    own_batch = batch.chunk(SIZE)[RANK] if splits_batch else batch
    ran = _compare(model, lambda model, x: model(x).square().mean(), batch, wrap, own_batch)
    assert {"addmm", "mm", "silu", "silu_backward"} <= ran, ran


def ddp():
    _compare_mlp(nn.parallel.DistributedDataParallel)


def fsdp2():
    def shard(model):
        fully_shard(model[0], mesh=MESH)
        return fully_shard(model, mesh=MESH)

    _compare_mlp(shard)


def tensor_parallel():
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    _compare_mlp(lambda model: parallelize_module(model, MESH, plan), splits_batch=False)


def _language_model(model_type):
    torch.manual_seed(0)
    return tiny_model(model_type, tie_word_embeddings=False).train().to(DEVICE), torch.randint(64, (SIZE, 5))


def _compare_patched(model_type, wrap, fused, splits_batch=True):
    """`wrap` also patches. `fused` are the operators of ours that must have run."""
    model, batch = _language_model(model_type)
    own_batch = batch.chunk(SIZE)[RANK] if splits_batch else batch
    ran = _compare(model, lambda model, ids: model(ids, labels=ids).loss, batch, wrap, own_batch)
    assert {f"tilewright::{name}" for name in fused.split()} <= ran, ran


def _patched(model):
    tw.patch(model)
    return model


def patched_under_ddp():
    def wrap(model):
        return nn.parallel.DistributedDataParallel(_patched(model))

    _compare_patched("qwen3_moe", wrap, "attention rms_norm experts cross_entropy")


def patched_under_fsdp2():
    def shard(model):
        for module in (model.model.layers[0].mlp, model.model.layers[0], model):
            fully_shard(module, mesh=MESH)
        return model

    _compare_patched("qwen3_moe", lambda model: shard(_patched(model)), "attention rms_norm experts cross_entropy")
    _compare_patched("llama", lambda model: _patched(shard(model)), "attention rms_norm glu cross_entropy")


def patched_under_tensor_parallelism():
    def shard(model):
        columns = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
        plan = {name: ColwiseParallel() for name in columns}
        plan |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
        parallelize_module(model.model.layers[0], MESH, plan)
        return _patched(model)

    _compare_patched("llama", shard, "attention rms_norm glu cross_entropy", splits_batch=False)

    model, batch = _language_model("llama")
    with torch.no_grad():  # where the patch would join the products of layers that were not sharded
        expected = model(batch.to(DEVICE)).logits
        with tw.enabled("all", device=DEVICE):
            found = shard(model)(batch.to(DEVICE)).logits
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


CHECKS = [ddp, fsdp2, tensor_parallel]
SLOW_CHECKS = [patched_under_ddp, patched_under_fsdp2, patched_under_tensor_parallelism]
