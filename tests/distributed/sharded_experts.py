"""A rank's checks of `parallel_experts`. Each makes the whole problem, and compares its share with plain PyTorch."""

import pytest
import torch
import torch.distributed as dist
from support.experts import plain_experts
from torch.utils.checkpoint import checkpoint

import tilewright as tw

RANK, SIZE = dist.get_rank(), dist.get_world_size()
DEVICE = "cuda" if dist.get_backend() == "nccl" else "cpu"
LAST = SIZE - 1
EXPERTS, HIDDEN, INNER = 2 * SIZE, 32, 16
BY_TOKEN = ("x", "ids", "weights")
FLOATS = ("x", "weights", "gate_up", "down", "down_bias")


def _problem(tokens, choices=range(-1, EXPERTS + 1)):
    """By default some slots are empty, and some tokens go twice to one expert."""
    torch.manual_seed(0)
    total = sum(tokens[:SIZE])
    whole = {
        "x": torch.randn(total, HIDDEN),
        "ids": torch.tensor(choices)[torch.randint(len(choices), (total, 3))],
        "weights": torch.rand(total, 3),
        "gate_up": torch.randn(EXPERTS, 2 * INNER, HIDDEN) / 4,
        "down": torch.randn(EXPERTS, HIDDEN, INNER) / 4,
        "down_bias": torch.randn(EXPERTS, HIDDEN),
    }
    whole = {name: tensor.to(DEVICE) for name, tensor in whole.items()}

    def share(name, tensor):
        return tensor.split(tokens[:SIZE] if name in BY_TOKEN else EXPERTS // SIZE)[RANK].detach()

    return whole, {name: share(name, tensor) for name, tensor in whole.items()}, share


def _compare(tokens=(5, 3), *, trained=FLOATS, asked=None, layer=tw.moe.parallel_experts, tolerance=1e-5, **problem):
    """`trained` and `asked` are this rank's tensors that require a gradient, and those that backward is asked for."""
    whole, own, share = _problem(tokens, **problem)
    for name in FLOATS:
        whole[name].requires_grad_(), own[name].requires_grad_(name in trained)
    expected, grad = plain_experts(**whole), torch.randn(whole["x"].shape).to(DEVICE)
    expected.backward(grad)

    result = layer(**own)
    result.backward(share("x", grad).to(result.dtype), inputs=asked and [own[name] for name in asked])
    found = {"result": result.float()} | {name: own[name].grad for name in asked or trained}
    wanted = {"result": share("x", expected)} | {name: share(name, whole[name].grad) for name in asked or trained}
    for name, value in wanted.items():
        size = value.abs().max().item() if value.numel() else 0
        torch.testing.assert_close(found[name], value, atol=tolerance * size, rtol=0)
    assert {"tilewright::experts", "tilewright::experts_backward"} <= set(tw.report(reset=True).ran)


def uneven_tokens_and_empty_slots():
    _compare()


def a_rank_with_no_tokens():
    _compare((0, 4))


def a_rank_whose_experts_get_none():
    _compare(choices=[0, 1])


def every_slot_empty():
    _compare(choices=[-1, EXPERTS])


def only_some_ranks_need_a_gradient():
    _compare(trained=["x"] if RANK == 0 else [])
    _compare(trained=["down"] if RANK == LAST else [])
    _compare(asked=["x"] if RANK == 0 else ["gate_up"])


def packed_weights_without_autograd():
    whole, own, _ = _problem((2, 1))
    for tensors in (whole, own):
        tensors["gate_up"] = tw.moe.MXFP4.quantize(tensors["gate_up"])
    with torch.inference_mode():
        result = tw.moe.parallel_experts(**own)
    expected = plain_experts(**whole | {"gate_up": whole["gate_up"].dequantize(torch.float32)})
    torch.testing.assert_close(result, expected.split((2, 1)[:SIZE])[RANK], atol=1e-3, rtol=1e-3)


def checkpointing_and_autocast():
    def layer(**own):
        with torch.autocast(DEVICE, torch.bfloat16):
            result = checkpoint(tw.moe.parallel_experts, **own, use_reentrant=False)
        assert result.dtype is torch.bfloat16
        return result

    _compare(trained=FLOATS if RANK == 0 else [], layer=layer, tolerance=0.05)


def compiled():
    _compare(layer=torch.compile(lambda **own: tw.moe.parallel_experts(**own) + 0, backend="aot_eager"))


def a_bad_argument_raises_on_every_rank():
    _, own, _ = _problem((2, 2))
    for change, message in [
        ({"down": own["down"][:, :, 1:]}, "must be"),
        ({"ids": own["ids"][1:]}, "differ in tokens"),
        ({"x": None}, "x must be a tensor"),
        ({"x": own["x"].to("meta")}, "x is on meta"),
        ({"activation": lambda rows: rows}, "the activation made"),
        ({"activaton": "relu"}, "unexpected keyword"),
    ]:
        with pytest.raises(Exception, match=message if RANK == LAST else f"rank {LAST} has .*{message}"):
            tw.moe.parallel_experts(**own | (change if RANK == LAST else {}))


def ranks_that_disagree_all_raise():
    if SIZE == 1:
        return
    _, own, _ = _problem((2, 2))
    fewer = {name: tensor if name in BY_TOKEN else tensor[RANK:] for name, tensor in own.items()}
    with pytest.raises(ValueError, match=r"rank 0 has 2 experts.*rank 1 has 1 experts"):
        tw.moe.parallel_experts(**fewer)
    with pytest.raises(RuntimeError, match="rank 1 cannot help"), torch.set_grad_enabled(RANK == 0):
        tw.moe.parallel_experts(**own | {"x": own["x"].requires_grad_()})


def a_group_of_some_ranks():
    group, (whole, _, _) = dist.new_group([LAST]), _problem((2, 2))
    if RANK == LAST:
        result = tw.moe.parallel_experts(**whole, group=group)
        torch.testing.assert_close(result, plain_experts(**whole), atol=1e-4, rtol=1e-4)
    else:
        with pytest.raises(ValueError, match="not in the group"):
            tw.moe.parallel_experts(**whole, group=group)


def with_the_switch_on():
    def layer(**own):
        tw.enable("all", device=DEVICE)
        return tw.moe.parallel_experts(**own)

    _compare(layer=layer)


CHECKS = [
    a_bad_argument_raises_on_every_rank,  # first, so that the rest show that the group still works
    ranks_that_disagree_all_raise,
    uneven_tokens_and_empty_slots,
    a_rank_with_no_tokens,
    a_rank_whose_experts_get_none,
    every_slot_empty,
    only_some_ranks_need_a_gradient,
    with_the_switch_on,
]
SLOW_CHECKS = [packed_weights_without_autograd, checkpointing_and_autocast, a_group_of_some_ranks, compiled]
