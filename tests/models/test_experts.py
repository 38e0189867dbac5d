import subprocess
import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from support import DEVICE, randn, tensor
from support.moe_models import logits_and_gradients, our_kernels_ran, tiny_model, tokens
from torch import nn

import tilewright as tw
from tilewright.models import registration

pytest.importorskip("transformers")

from tilewright.models.experts import experts_activation

CLOSE = {"rtol": 1e-3, "atol": 1e-4}


@pytest.mark.parametrize(
    ("model_type", "fused"), [("mixtral", "swiglu"), ("qwen3_moe", "swiglu"), ("gpt_oss", "clamped_swiglu")]
)
def test_logits_gradients_and_generation(model_type, fused):
    model = tiny_model(model_type, "tilewright")
    assert experts_activation(model.model.layers[0].mlp.experts)[0] == fused
    actual = logits_and_gradients(model)
    assert our_kernels_ran()
    generated = model.eval().generate(tokens(), max_new_tokens=2, do_sample=False)
    assert our_kernels_ran()
    model.set_experts_implementation("eager")
    assert torch.equal(generated, model.generate(tokens(), max_new_tokens=2, do_sample=False))
    torch.testing.assert_close(actual, logits_and_gradients(model), **CLOSE)


def experts_of(model_type="mixtral", **changes):
    return tiny_model(model_type, **changes).model.layers[0].mlp.experts


def experts_class(model_type, prefix, **sizes):
    modeling = pytest.importorskip(f"transformers.models.{model_type}.modeling_{model_type}")
    config = getattr(import_module("transformers"), f"{prefix}Config")(hidden_size=32, **sizes)
    module = getattr(modeling, f"{prefix}Experts")(config).to(DEVICE)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.3)
    return module


def changed(module, **attributes):
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def hooked():
    module = experts_of()
    module.act_fn.register_forward_hook(lambda module, args, result: result + 1)
    return module


def parametrised():
    return nn.utils.parametrize.register_parametrization(experts_of(), "down_proj", nn.Tanh())


class DoubledSiLU(nn.SiLU):
    def forward(self, x):
        return 2 * super().forward(x)


def assert_same_as(implementation, module, dtype=torch.float32, share=1e-4):
    x, weights = randn(3, 32, dtype=dtype).requires_grad_(), randn(3, 2).requires_grad_()
    ids, results = tensor([[0, 3], [3, 1], [1, 0]]), []
    for name in ("tilewright", implementation):
        module.config._experts_implementation = name
        y = module(x, ids, weights)
        results.append((y, *torch.autograd.grad(y.square().mean(), [x, weights, *module.parameters()])))
    for actual, expected in zip(*results):
        assert actual.dtype == expected.dtype
        assert (actual - expected).abs().max() <= share * expected.abs().max()


UNGATED = {"n_routed_experts": 4, "moe_intermediate_size": 24}
UNUSUAL = {
    "gelu": (lambda: experts_of(hidden_act="gelu"), "geglu"),
    "tanh gelu": (lambda: experts_of(hidden_act="gelu_pytorch_tanh"), "geglu_tanh"),
    "mish": (lambda: experts_of(hidden_act="mish"), None),
    "a learnt activation": (lambda: experts_of(hidden_act="prelu"), None),
    "a subclass of SiLU": (lambda: changed(experts_of(), act_fn=DoubledSiLU()), None),
    "a hook": (hooked, None),
    "another limit": (lambda: changed(experts_of("gpt_oss"), limit=2.0), None),
    "another alpha": (lambda: changed(experts_of("gpt_oss"), alpha=1.0), None),
    "a replaced gate": (lambda: changed(experts_of("gpt_oss"), _apply_gate=lambda x: x[:, ::2] - x[:, 1::2]), None),
    "no gate": (lambda: experts_class("nemotron_h", "NemotronH", **UNGATED), None),
    "no gate, silu": (lambda: experts_class("nemotron_h", "NemotronH", mlp_hidden_act="silu", **UNGATED), "silu"),
    "a model's own gate": (lambda: experts_class("deepseek_v4", "DeepseekV4", swiglu_limit=1.0, **UNGATED), None),
    "a parametrised weight": (parametrised, "swiglu"),
}


@pytest.mark.parametrize(("make", "fused"), UNUSUAL.values(), ids=UNUSUAL)
def test_only_certain_gates_are_fused_and_all_are_right(make, fused):
    module = make()
    activation, _ = experts_activation(module)
    assert activation == fused if fused else callable(activation)
    assert_same_as("eager", module)
    assert our_kernels_ran()


def test_autocast_keeps_the_dtypes_of_the_result_and_gradients():
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_same_as("eager", experts_of("gpt_oss"), share=0.05)
    assert our_kernels_ran()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_float32_routing_weights_in_a_model_of_another_dtype(dtype):
    assert_same_as("eager", experts_of().to(dtype), dtype, share=0.05)
    assert our_kernels_ran()


class Marked(torch.Tensor):
    pass


def test_a_tensor_subclass_goes_to_transformers():
    module = experts_of()
    module.down_proj = nn.Parameter(module.down_proj.detach().as_subclass(Marked))
    with pytest.warns(UserWarning, match="is a Marked"):
        assert_same_as("grouped_mm", module)
    assert not our_kernels_ran()


def test_a_norm_after_each_expert_goes_to_transformers():
    module = changed(experts_of(), has_post_expert_norm=True, _apply_post_expert_norm=lambda rows, ids: rows.tanh())
    with pytest.warns(UserWarning, match="normalises each expert's output"):
        assert_same_as("grouped_mm", module)
    assert not our_kernels_ran()


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
def test_it_compiles_as_one_graph(model_type):
    module = experts_of(model_type, experts_implementation="tilewright").requires_grad_(False)
    args = randn(2, 32), tensor([[0, 3], [3, 1]]), randn(2, 2)
    torch.compiler.reset()
    actual = torch.compile(module, fullgraph=True, backend="eager")(*args)
    assert tw.report().ran == {"tilewright::experts": 1}
    assert torch.equal(actual, module(*args))


def test_importing_tilewright_first_is_enough_and_costs_nothing():
    script = """
import sys, tilewright
assert not {"torch", "transformers"} & set(sys.modules)
from transformers.integrations import moe
assert "tilewright" in moe.ALL_EXPERTS_FUNCTIONS and "tilewright.operators" not in sys.modules
assert type(moe.__loader__).__name__ == type(moe.__spec__.loader).__name__ == "SourceFileLoader"
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_importing_transformers_first_is_enough(monkeypatch):
    moe = import_module("transformers.integrations.moe")
    monkeypatch.delitem(moe.ExpertsInterface._global_mapping, "tilewright")
    registration.register_with_transformers()
    assert "tilewright" in moe.ALL_EXPERTS_FUNCTIONS


def test_a_changed_interface_gives_a_warning_and_no_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers.integrations.moe", SimpleNamespace())
    with pytest.warns(UserWarning, match="could not register"):
        registration.register_with_transformers()
