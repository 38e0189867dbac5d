"""`verify` where it compares with a reference: our own operators, attention, and grouped and fp8 products."""

import tempfile
import textwrap

import declared_cases
import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, randn, tensor
from support.attention import inputs, left_padded
from support.experts import matrices, random_ids
from support.families import generated_logits, loss_and_gradients, padded_batch, twins
from support.fp8 import fp8_step
from support.packed_weights import mxfp4
from support.planted import planted

import tilewright as tw
from tilewright import verification
from tilewright.core.op import OWN_OPS
from tilewright.operators.causal_conv import causal_conv1d_update
from tilewright.operators.define import DECLARED
from tilewright.operators.gated_norm import gated_rms_norm
from tilewright.operators.glu import activate, merged_glu
from tilewright.operators.layer_norm import add_layer_norm
from tilewright.operators.packed_linear import packed_project
from tilewright.operators.paged_attention import PagedAttention
from tilewright.verification.comparison import difference


def verifying(include=()):
    return tw.verify(mode="all", include=include, device=DEVICE)


@pytest.fixture(autouse=True)
def saved_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture
def outcomes(monkeypatch):
    """Each checked call, with a copy of what it left."""
    seen = []

    def recording(call, ours):
        seen.append((call, {name: x.clone() for name, x in ours.items() if torch.is_tensor(x)}))
        return difference(call, ours)

    monkeypatch.setattr(verification, "difference", recording)
    return seen


def test_a_layer_may_round_to_a_subnormal_where_its_formula_does():
    x, gate = tensor([[1e-6, 3e-6]], torch.float16), tensor([[30.0, 30.0]], torch.float16)
    with verifying() as found:
        gated_rms_norm(x, gate, tensor([0.7, 0.3], torch.float16), 0.5)
    assert found.agreed.total() == 1


def leaf(*shape):
    return randn(*shape, dtype=torch.bfloat16).requires_grad_()


def train(*results):
    torch.autograd.backward(results, [torch.randn_like(x) for x in results])


def every_operator():
    x, ids = leaf(6, 32), random_ids(6, 2, 3)
    gated = {"activation": "swiglu", "interleaved": True}
    train(*tw.nn.rms_norm(x, leaf(32), residual=leaf(6, 32)), tw.nn.geglu(x, leaf(6, 32)))
    train(*tw.nn.layer_norm(x, leaf(32), leaf(32), residual=leaf(6, 32)), tw.nn.rms_norm(x, None))
    train(add_layer_norm(x, leaf(6, 32), leaf(32), None, 1e-5), merged_glu(x, "swiglu"), activate(x, "quick_gelu"))
    train(tw.nn.rope(leaf(1, 2, 3, 8), None, randn(1, 3, 4), randn(1, 3, 4), interleaved=True, rotary_dim=4)[0])
    train(*tw.nn.rope(leaf(1, 2, 3, 8), leaf(1, 1, 3, 8), randn(1, 3, 4), randn(1, 3, 4)))
    train(tw.nn.attention(leaf(1, 2, 5, 16), leaf(1, 1, 7, 16), leaf(1, 1, 7, 16), causal=True, sinks=leaf(2)))
    train(tw.nn.attention(*[leaf(1, 1, 5, 16) for _ in "qkv"], ~left_padded([2], 5, 5) * -1e9))
    train(tw.nn.linear_cross_entropy(x, leaf(9, 32), ids[:, 0], softcap=5.0, label_smoothing=0.1))
    train(*tw.nn.token_log_probs(x, leaf(16, 32), ids[:, 0], entropy=True, temperature=4.0))
    train(tw.nn.lora_linear(x, leaf(8, 32), leaf(2, 32), leaf(8, 2), dropout_p=0.5))
    train(tw.moe.route(x, 2)[0], tw.matmul(x, leaf(32, 16), leaf(16), scale=0.5, **gated))
    routed = {"groups": tw.moe.sort(ids, 3), "gather": True, "scatter": True, "row_scale": leaf(6, 2)}
    train(tw.matmul(x, leaf(3, 32, 16), leaf(3, 16), **routed, **gated))
    biases = {"gate_up_bias": leaf(3, 32), "down_bias": leaf(3, 32)}
    train(tw.moe.experts(x, leaf(3, 32, 32), leaf(3, 32, 16), ids, leaf(6, 2), **biases, **gated))
    tokens = *[leaf(1, 5, 1, 16) for _ in "qkv"], -leaf(1, 5, 1).sigmoid(), leaf(1, 5, 1).sigmoid()
    train(*tw.nn.gated_delta_rule(*tokens, output_final_state=True, normalize_qk=True))
    train(tw.nn.causal_conv1d(leaf(1, 8, 3), leaf(8, 2)), gated_rms_norm(x, leaf(6, 32), leaf(32), 1e-6))
    fp8_step()
    with torch.no_grad():
        causal_conv1d_update(randn(1, 8, 1), randn(1, 8, 2), randn(8, 2))
        tw.nn.sample(x, top_k=9, top_p=0.8, repetition_penalty=1.2, previous_tokens=ids)
        pages, table = [randn(2, 2, 4, 1, 16)], ids.new_ones(2)
        PagedAttention.call(*[randn(1, 1, 1, 16) for _ in "qkv"], pages, table, table[1:], table[1:] + 2, *[None] * 5)
        for case in ("row product, gated", "few rows product", "rms_norm, early", "cached attention"):
            declared_cases.prepared(case, DEVICE)()
        for case in ("packed row product, gated", "packed few rows", "packed linear, INT4", "unpack, NF4"):
            declared_cases.prepared(case, DEVICE)()
        for case in ("route, early", "experts, early"):
            declared_cases.prepared(case, DEVICE)()
        packed_project(x, [mxfp4((8, 32))[0]], [None])
        tw.matmul(x, x.mT, out=x.new_empty(6, 6))
        torch.ops.tilewright.project(x, [leaf(16, 32)], [leaf(16)], None, 8)


def test_every_operator_agrees_and_each_of_its_tensors_is_checked(outcomes):
    with verifying() as verified:
        every_operator()
    assert set(verified.agreed) == DECLARED.keys() & OWN_OPS.keys() and not verified.unchecked
    for call, outcome in outcomes:
        for name, x in outcome.items():
            if (call.op.name, name) == ("tilewright::summarize_logits", "result 4"):
                continue  # rounding can decide the argmax
            wrong = x.contiguous().flatten().clone()
            largest = wrong.double().abs().argmax()
            wrong[largest] = ~wrong[largest] if wrong.dtype is torch.bool else -wrong[largest].double()
            assert name in (difference(call, outcome | {name: wrong.view(x.shape)}) or ""), (call.op.name, name)


def test_a_wrong_layer_in_a_patched_model_is_named_and_reproduced():
    model, _ = twins("gemma")
    right = OWN_OPS["tilewright::glu"].planner
    with planted("tilewright::glu", lambda p, gate, up, activation: right(p, gate, up, "swiglu")):
        with pytest.raises(AssertionError, match="tilewright::glu disagrees") as caught, verifying():
            model(**padded_batch())
        lines = [line for line in str(caught.value).splitlines() if line.startswith("    ")]
        with pytest.raises(AssertionError, match="tilewright::glu disagrees"):
            exec(textwrap.dedent("\n".join(lines)), {})
    assert "/transformers/" in str(caught.value) and "exclude=" not in str(caught.value)


def test_a_patched_model_trains_and_generates_as_without():
    """The references use autograd, inside a checkpoint and inside a backward pass."""
    model = twins("gpt_oss", num_hidden_layers=1)[0].train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with torch.autocast(DEVICE, torch.bfloat16):
        expected = loss_and_gradients(model)
        with verifying() as verified:
            actual = loss_and_gradients(model)
    assert all(torch.equal(actual[name], x) for name, x in expected.items())
    with verifying("mm") as generating, torch.inference_mode():
        generated_logits(model, 1, **padded_batch())
    assert verified.agreed["patched GptOssExperts"]
    # Checkpointing hooks the embedding, so the model and its backbone are not compared.
    reason = "a patched module has hooks inside it, which would run twice"
    assert verified.unchecked == generating.unchecked == {reason: 2}
    assert "tilewright::experts_backward" in verified.agreed and "tilewright::project" in generating.agreed


def test_rounding_is_no_alarm():
    """Gradients that cancel, softmaxes that are sure, and empty slots beside a kink."""
    x, ids = randn(4, 32).requires_grad_(), tensor([[0, -1], [1, 0], [2, 2], [1, 0]])
    weights = [(matrices(2, 32, size, torch.bfloat16) * 8).requires_grad_() for size in (32, 16)]
    with verifying() as verified:
        tw.nn.rms_norm(x, torch.ones(32, device=DEVICE), 0.0).square().sum().backward()
        tw.moe.route(x, 3)[0].sum().backward()
        sure = (x.detach().argsort(1) * 40.0).requires_grad_()
        train(tw.moe.route(sure, 2)[0], tw.nn.linear_cross_entropy(sure, torch.eye(32, device=DEVICE), sure.argmax(1)))
        tw.matmul(torch.cat([x, -x], 1)[:1], torch.ones(64, 1, device=DEVICE))
        train(tw.nn.attention(*[x.requires_grad_() for x in inputs(3, 1)]))
        train(tw.moe.experts(leaf(4, 32), *weights, ids, leaf(4, 2), activation="clamped_swiglu"))
    assert verified.agreed.total() == 14 and not verified.unchecked


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_nan_from_nowhere_is_a_mismatch(outcomes, dtype):
    with verifying():
        tw.nn.swiglu(*randn(2, 4, dtype=dtype))
    ((call, outcome),) = outcomes
    outcome["the result"][1] = torch.nan
    assert "At [1] it is nan" in difference(call, outcome)


def test_overflow_is_no_alarm():
    large = torch.full((2, 8), 6e4, dtype=torch.float16, device=DEVICE)
    with verifying() as verified:
        tw.nn.rms_norm(randn(2, 8) * 1e25, randn(8))  # the squares pass float32's range, as in the formula
        tw.nn.rms_norm(large, large[0] / 6e4, residual=large)
    assert verified.agreed.total() == 1 and "the plain formula overflows" in str(verified)


def sdpa(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def heads():
    return [leaf(1, 2, 48, 64) for _ in "qkv"]


def experts():
    weights = [matrices(3, 32, size, torch.bfloat16).requires_grad_() for size in (32, 16)]
    return tw.moe.experts(leaf(24, 32), *weights, random_ids(24, 2, 3), leaf(24, 2))


def grouped():
    x, w = randn(32, 64, dtype=torch.bfloat16), randn(2, 32, 64, dtype=torch.bfloat16).mT
    return torch._grouped_mm(x, w, tensor([16, 32], torch.int32))


def scaled():
    x, one = randn(32, 64).to(torch.float8_e4m3fn), torch.ones((), device=DEVICE)
    return torch._scaled_mm(x, x.mT, one, one, out_dtype=torch.bfloat16)


SUMS = {
    "tilewright::matmul": lambda: train(tw.matmul(leaf(48, 64), leaf(64, 32), activation="silu")),
    "tilewright::attention": lambda: train(tw.nn.attention(*heads(), causal=True)),
    "tilewright::experts": lambda: train(experts()),
    "_scaled_dot_product": lambda: train(sdpa(*heads())),
    "_grouped_mm": grouped,
    "_scaled_mm": scaled,
}


@pytest.mark.parametrize("name", SUMS)
def test_a_sum_that_is_a_fortieth_too_large_is_found(outcomes, name):
    """That is under 3% of the largest result everywhere."""
    with verifying(include=None):
        SUMS[name]()
    checked = [(call, outcome) for call, outcome in outcomes if call.op.name.startswith(name)]
    assert checked
    for call, outcome in checked:
        for result in [x for x in ("the result", "result 0", "x's gradient", "v's gradient") if x in outcome]:
            wrong = outcome[result].clone().mul_(1.025)
            assert result in (difference(call, outcome | {result: wrong}) or ""), call.op.name


def with_wrong_lse(attend):
    """Trains through a forward whose saved log-sum-exp is then off by log(2), which halves the gradients."""

    def pack(x):
        return x + 0.7 if x.dtype is torch.float32 else x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        result = attend(*heads())
    train(result)


@pytest.mark.parametrize("attend", [tw.nn.attention, sdpa])
def test_a_wrong_statistic_from_the_forward_cannot_hide(attend):
    with pytest.raises(AssertionError, match=r"attention\w*_backward disagrees"), verifying(include=None):
        with_wrong_lse(attend)


def test_a_wrong_gradient_is_named_and_reproduced():
    name = "tilewright::glu_backward"
    right = OWN_OPS[name].planner
    with planted(name, lambda p, grad, gate, up, activation, again: right(p, grad, gate, up, "geglu", again)):
        with pytest.raises(AssertionError, match=r"glu_backward disagrees.*gate's gradient") as caught, verifying():
            train(tw.nn.swiglu(leaf(4, 32), leaf(4, 32)))
        lines = textwrap.dedent("\n".join(line for line in str(caught.value).splitlines() if line.startswith("    ")))
        with pytest.raises(AssertionError, match="glu_backward disagrees"):
            exec(lines, {})
    exec(lines, {})


def test_a_backward_whose_inputs_are_gone_is_named_as_unchecked():
    earlier = tw.nn.swiglu(leaf(4), leaf(4))
    with verifying() as verified:
        x = leaf(4, 8) * 2
        later = tw.nn.rms_norm(x, leaf(8), residual=leaf(4, 8))[0]
        x.add_(1)
        train(earlier, later)
    assert "1 not checked: a gradient is checked from its forward's inputs" in str(verified)
    assert "1 not checked: an input was changed in place" in str(verified)


@tw.pointwise
def twofold(x):
    return x + x


def test_a_users_own_code_is_named_as_unchecked():
    x = randn(16, 16)
    with verifying() as verified:
        tw.matmul(twofold(x), x, activation=twofold)
    assert str(verified).splitlines()[1:] == [
        "1 not checked: tilewright::twofold is your own kernel, so there is nothing to compare it with",
        "1 not checked: tilewright::matmul was given your own activation, twofold",
    ]
