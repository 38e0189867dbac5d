"""Gradient checkpointing in a patched model, against the same in a stock one."""

import copy
import pickle
from types import MethodType

import pytest
import torch
from support.families import assert_close, layers_that_ran, loss_and_gradients, stock_model, twins

import tilewright as tw
from tilewright.models.patch import gradient_checkpoints

pytestmark = pytest.mark.oldest_transformers


def checkpointed_twins():
    models = twins()
    for model in models:
        model.gradient_checkpointing_enable()
    return models


def test_the_recomputation_is_a_replay():
    assert_close(*map(loss_and_gradients, checkpointed_twins()))
    assert tw.report().ran["tilewright::rope"] == 2 and tw.report().modules["checkpoint"][1:3] == (1, 0)


def ablate(layer):
    def hook(module, args, results):
        results[0].data[..., :16] = 0

    layer.self_attn.register_forward_hook(hook)


def swap_a_weight(layer):
    def swap(module, args):
        weight.data = 2 * stored

    def restore(module, args, result):
        weight.data = stored

    weight = layer.mlp.up_proj.weight
    stored = weight.data
    layer.mlp.register_forward_pre_hook(swap)
    layer.mlp.register_forward_hook(restore, always_call=True)


def clamp_a_weight(layer):
    @torch.no_grad()
    def clamp(module, args):
        module.up_proj.weight.clamp_(-0.1, 0.1)

    layer.mlp.register_forward_pre_hook(clamp)


def quantise_in_a_forward(layer):
    def forward(x, stock=layer.mlp.forward):
        x.data.copy_(x.data.round())
        return stock(x)

    layer.mlp.forward = forward


def quantise_under_a_decorator(layer):
    quantise_in_a_forward(layer)
    quantising = layer.mlp.forward
    layer.mlp.forward = MethodType(torch.enable_grad()(lambda _, x: quantising(x)), layer.mlp)


@pytest.mark.parametrize(
    "alter", [ablate, swap_a_weight, clamp_a_weight, quantise_in_a_forward, quantise_under_a_decorator]
)
def test_a_users_code_runs_again(alter):
    models = checkpointed_twins()
    for model in models:
        alter(model.model.layers[0])
    assert_close(*map(loss_and_gradients, models))
    assert tw.report().modules["checkpoint"][1:3] == (0, 1) and "attention_backward" in layers_that_ran()


@pytest.mark.parametrize("options", [{}, {"determinism_check": "default"}], ids=["ours", "pytorchs"])
def test_a_square_weight_never_passes_for_its_transpose(options):
    """Frozen projections save their weights, and the stock ones that a hook brings in save the transposes."""
    model = stock_model(num_key_value_heads=2).train()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("norm" in name)
    model.gradient_checkpointing_enable({"use_reentrant": False, **options})
    tw.patch(model)
    ids = torch.tensor([[5, 9, 33]], device=model.device)
    with model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda *_: None):
        loss = model(ids, labels=ids, use_cache=False).loss
    with pytest.raises(torch.utils.checkpoint.CheckpointError):
        loss.backward()


def test_a_swapped_weight_is_kept_without_a_checkpoint_too():
    models = twins()
    for model in models:
        swap_a_weight(model.model.layers[0])
    assert_close(*map(loss_and_gradients, models))
    assert tw.report().modules["model.layers.0.mlp"][1:3] == (1, 0)


@pytest.mark.parametrize("patched_first", [True, False])
def test_our_checkpoint_lasts_as_long_as_the_patch(patched_first):
    def function_of(model):
        return model.model.layers[0]._gradient_checkpointing_func.func

    model = stock_model()
    if not patched_first:
        model.gradient_checkpointing_enable()
    changes = tw.patch(model)
    if patched_first:
        model.gradient_checkpointing_enable()
    assert function_of(model) is function_of(copy.deepcopy(model)) is gradient_checkpoints.checkpoint
    model.disable_input_require_grads()  # its hook cannot be pickled
    assert function_of(pickle.loads(pickle.dumps(model))) is torch.utils.checkpoint.checkpoint
    changes.undo()
    assert function_of(model) is torch.utils.checkpoint.checkpoint
