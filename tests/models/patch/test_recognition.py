"""Plain modules are recognised by what they do, and a lookalike is left."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, ours, randn
from support.families import assert_close, layers_that_ran
from torch import nn

import tilewright as tw

WIDTH = 16


def module_of(function, **attributes):
    module = type("Custom", (nn.Module,), {"forward": function})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module.to(DEVICE)


def norm_of(function, **attributes):
    return module_of(function, w=nn.Parameter(torch.randn(WIDTH)), eps=0.01, **attributes)


def rms(x, eps):
    return x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + eps).to(x.dtype)


def step(module, x):
    x = x.clone().requires_grad_()
    y = module(x)
    return y, torch.autograd.grad(y.sin().sum(), [x, *module.parameters()])


def assert_runs(module, operators, x=None):
    x = randn(2, 5, WIDTH) if x is None else x
    patched = copy.deepcopy(module)
    tw.patch(patched)
    assert_close(step(patched, x), step(module, x))
    assert {name for name in layers_that_ran() if not name.endswith("backward")} == operators
    with torch.no_grad(), ours(include="mm"):
        actual = patched(x)
    assert_close(actual, module(x))


def by_norm(self, x):
    return x / torch.sqrt(x.norm(dim=-1, keepdim=True) ** 2 / x.shape[-1] + self.eps) * self.w


def by_moments(self, x):
    return (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True, unbiased=False) + self.eps).sqrt() * (1 + self.w)


@pytest.mark.parametrize(
    ("make", "operator"),
    [
        (lambda: norm_of(lambda self, x: rms(x, self.eps) * self.w), "rms_norm"),
        (lambda: norm_of(lambda self, x: rms(x, 1e-5) * (self.w + 1)), "rms_norm"),
        (lambda: norm_of(by_norm), "rms_norm"),
        (lambda: nn.RMSNorm(WIDTH, device=DEVICE), "rms_norm"),
        (lambda: module_of(lambda self, x: rms(x, 0.5)), "unweighted_rms_norm"),
        (lambda: norm_of(by_moments), "layer_norm"),
        (lambda: nn.LayerNorm(WIDTH, bias=False, device=DEVICE), "layer_norm"),
    ],
)
def test_a_norm_in_any_spelling(make, operator):
    assert_runs(make(), {operator})


def counting(self, x):
    self.calls = 1
    return rms(x, self.eps) * self.w


SEEN = []
LOOKALIKES = {
    "calls `clamp`": lambda self, x: rms(x, self.eps).clamp(-1e4, 1e4) * self.w,
    "branches on a size": lambda self, x: rms(x, self.eps if x.size(0) * 2 < 5000 else 1) * self.w,
    "branches on a value": lambda self, x: rms(x, self.eps) * (self.w if x.sum() else 2),
    "differs between training and evaluation": lambda self, x: rms(x, self.eps) * self.w * (1 + self.training),
    "calls `detach`": lambda self, x: x * (x.detach().square().mean(-1, keepdim=True) + self.eps).rsqrt() * self.w,
    "calls `dropout`": lambda self, x: F.dropout(rms(x, self.eps), 1e-9) * self.w,
    "match none": lambda self, x: x / (x.square().mean(-1, keepdim=True).sqrt() + self.eps) * self.w,
    "calls `is_cuda`": lambda self, x: rms(x, self.eps) * self.w * (1 + x.is_cuda),
    "uses `is_grad_enabled`": lambda self, x: rms(x, self.eps) * self.w * torch.is_grad_enabled(),
    "uses `random`": lambda self, x: rms(x, self.eps) * self.w * (random.random() > 1e-9),
    "uses `SEEN`": lambda self, x: SEEN.append(1) or rms(x, self.eps) * self.w,
    "sets `calls`": counting,
    "slices at a fixed": lambda self, x: x * (x[..., :64].square().mean(-1, keepdim=True) + self.eps).rsqrt() * self.w,
}


@pytest.mark.parametrize("reason", LOOKALIKES)
def test_a_lookalike_is_left_with_its_reason_and_unharmed(reason):
    module = norm_of(LOOKALIKES[reason])
    type(module).__name__ = "CustomNorm"
    before = torch.get_rng_state(), module.w.clone(), random.getstate()
    result = tw.patch(module)
    assert not result.changed and reason in result.left[""]
    assert torch.equal(torch.get_rng_state(), before[0]) and torch.equal(module.w, before[1])
    assert random.getstate() == before[2] and not SEEN and not hasattr(module, "calls")


def test_a_norm_that_overflows_in_float16_keeps_doing_so():
    module = norm_of(lambda self, x: x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() * self.w).half()
    x = 1000 * randn(2, WIDTH, dtype=torch.float16)
    expected = module(x)
    assert tw.patch(module).changed
    assert torch.equal(module(x), expected) and "dtypes" in str(tw.report())


def linears(**widths):
    return {name: nn.Linear(WIDTH, width * WIDTH) for name, width in widths.items()}


def nested(self, x):
    return self.c(F.silu(self.a(x)) * self.b(x))


def line_by_line(self, x):
    up = self.b(x)
    gate = self.a(x)
    gate = F.gelu(gate, approximate="tanh")
    return self.c(up * gate)


def merged(self, x):
    up, gate = torch.chunk(self.a(x), 2, dim=-1)
    return self.c(F.silu(gate) * up)


def gate_used_again(self, x):
    gate, up = self.a(x).chunk(2, dim=-1)
    return self.c(F.silu(gate) * up) + gate


def block(self, x):
    hidden = self.a(x)
    x = x + hidden
    hidden = self.c(self.act(self.b(self.norm(x))))
    return self.norm(hidden + x)


def attending(self, x):
    q, k, v = (y.unflatten(-1, (2, -1)).transpose(1, 2) for y in (self.a(x), self.b(x), self.c(x)))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@pytest.mark.parametrize(
    ("make", "operators"),
    [
        (lambda: module_of(nested, **linears(a=1, b=1, c=1)), {"glu"}),
        (lambda: module_of(line_by_line, **linears(a=1, b=1, c=1)), {"glu"}),
        (lambda: module_of(merged, **linears(a=2, c=1)), {"activate"}),
        (lambda: module_of(gate_used_again, **linears(a=2, c=1)), {"glu"}),
        (lambda: nn.Sequential(nn.Linear(WIDTH, 8), nn.GELU(), nn.Linear(8, 4)).to(DEVICE), {"activate"}),
        (
            lambda: module_of(block, **linears(a=1, b=1, c=1), act=nn.GELU(), norm=nn.LayerNorm(WIDTH)),
            {"layer_norm", "add_layer_norm", "activate"},
        ),
        (lambda: module_of(attending, **linears(a=1, b=1, c=1)), {"attention"}),
    ],
)
def test_a_plain_module_gets_its_parts(make, operators):
    assert_runs(make(), operators)


@pytest.mark.parametrize(("rows", "operator"), [(32, "matmul"), (33, "activate")])
@torch.no_grad()
def test_the_product_applies_the_activation_only_for_few_rows(rows, operator):
    module, x = nn.Sequential(nn.Linear(WIDTH, 8), nn.GELU()).to(DEVICE), randn(rows, WIDTH)
    expected = module(x)
    tw.patch(module)
    with ours(include="mm"):
        actual = module(x)
    assert_close(actual, expected)
    assert layers_that_ran() == {operator}


def changes_its_input_midway(self, x):
    x = x.clone()
    gate = self.a(x)
    x.mul_(2)
    up = self.b(x)
    return F.silu(gate) * up


def reads_state_that_a_call_changes(self, x):
    hidden = self.grow(x)
    return F.silu(self.a(self.factor * hidden))


class Growing(nn.Module):
    forward, factor = reads_state_that_a_call_changes, 1

    def __init__(self):
        super().__init__()
        self.a = nn.Linear(WIDTH, WIDTH)

    def grow(self, x):
        self.factor += 1
        return x


def changes_its_input_by_another_name(self, x):
    x = skip = x[None, None].clone()
    q = self.a(x)
    skip = skip.add_(q)
    k = self.b(x)
    return F.scaled_dot_product_attention(q, k, k)


def sets_a_global(self, x):
    global FEATURES
    FEATURES = F.gelu(self.a(x))
    return self.b(FEATURES)


def test_a_global_is_still_set():
    module, x = module_of(sets_a_global, **linears(a=1, b=1)), randn(3, WIDTH)
    assert tw.patch(module).changed
    module(x)
    assert_close(FEATURES, F.gelu(module.a(x)))


def two_heads(self, x):
    hidden = F.gelu(self.a(x))
    return self.b(hidden), self.c(hidden)


def test_an_unused_head_gets_no_gradient():
    module = module_of(two_heads, **linears(a=1, b=1, c=1))
    assert tw.patch(module).changed
    module(randn(3, WIDTH))[0].sum().backward()
    assert module.b.weight.grad is not None and module.c.weight.grad is None


def routing(self, logits):
    weights, ids = logits.sigmoid().topk(2, dim=-1)
    weights = weights / (weights.sum(-1, keepdim=True) + self.eps)
    return weights, ids


@pytest.mark.parametrize("eps", [1e-6, 1e-20])
def test_a_router_keeps_its_epsilon(eps):
    module, logits = module_of(routing, eps=eps), randn(5, 8) - 16
    expected = module(logits)
    assert tw.patch(module).changed
    assert_close(module(logits), expected)
    assert "route" in " ".join(layers_that_ran())


def test_a_shallow_copy_is_stock_and_a_deep_one_is_patched():
    module, x = norm_of(lambda self, x: rms(x, self.eps) * self.w), randn(3, WIDTH)
    tw.patch(module)
    shallow = copy.copy(module)
    shallow.eps = 10.0
    assert_close(shallow(x), rms(x, 10.0) * module.w)
    assert not layers_that_ran()
    copy.deepcopy(module)(x)
    assert layers_that_ran() == {"rms_norm"}


def test_a_norm_without_weights_keeps_its_width():
    module = nn.LayerNorm(WIDTH, elementwise_affine=False)
    assert tw.patch(module).changed
    with pytest.raises(RuntimeError, match="normalized_shape"):
        module(randn(3, WIDTH + 1))


@pytest.mark.parametrize(
    "make",
    [
        lambda: module_of(changes_its_input_midway, **linears(a=1, b=1)),
        lambda: module_of(changes_its_input_by_another_name, **linears(a=1, b=1)),
        Growing,
    ],
)
@torch.no_grad()
def test_rewriting_keeps_the_order_of_effects(make):
    stock, x = make().to(DEVICE), randn(2, WIDTH)
    module = copy.deepcopy(stock)
    assert tw.patch(module).changed
    assert_close(module(x), stock(x))


def test_a_forward_whose_file_was_edited_is_not_rewritten_from_it(tmp_path):
    path, namespace = tmp_path / "layer.py", {"F": F}
    text = "def forward(self, x):\n    return self.c(F.silu(self.a(x)) * self.b(x)) + x\n"
    path.write_text(text.replace("+", "-"))
    exec(compile(text, str(path), "exec"), namespace)
    assert_runs(module_of(namespace["forward"], **linears(a=1, b=1, c=1)), {"glu"})


def test_a_forward_with_no_source():
    namespace = {"F": F, "torch": torch}
    exec("def forward(self, x):\n a, b = self.a(x).chunk(2, dim=-1)\n return self.c(F.silu(a) * b)[:, 1:]", namespace)
    assert_runs(module_of(namespace["forward"], **linears(a=2, c=1)), {"activate"})


def test_an_error_in_a_rewritten_forward_shows_the_users_line():
    module = module_of(nested, **linears(a=1, b=1, c=1))
    tw.patch(module)
    with pytest.raises(RuntimeError) as caught:
        module(randn(2, 3))
    assert any(
        entry.lineno == nested.__code__.co_firstlineno and entry.path.name == "test_recognition.py"
        for entry in caught.traceback
    )
