"""Where our products and attention were never timed, a patched model runs PyTorch's, and says so."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from support import current_device, ours, with_target
from support.families import assert_close, layers_that_ran, loss_and_gradients, twins
from support.moe_models import tokens

from tilewright.models.patch import serving

pytest.importorskip("transformers")
PRODUCTS = {"attention", "attention_backward", "project", "experts", "experts_backward"}


@pytest.fixture(autouse=True)
def unmeasured_chip():
    target = current_device().target
    serving._warn_of_unmeasured.cache_clear()
    with with_target(replace(target, name="sm75", gemm=replace(target.gemm, measured=False))):
        yield


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_training_keeps_the_other_fusions_and_warns_once(family):
    model, stock = twins(family)
    with pytest.warns(RuntimeWarning, match="have not been timed on sm75") as caught:
        assert_close(loss_and_gradients(model), loss_and_gradients(stock))
    ran = layers_that_ran()
    assert not ran & PRODUCTS and {"rms_norm", "cross_entropy"} <= ran
    assert sum("sm75" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"mode": "fast"}, set()),
        ({"mode": "all"}, {"attention", "project"}),
        ({"mode": "fast", "batch_invariant": True}, {"attention"}),
    ],
)
@torch.no_grad()
def test_decoding_runs_ours_only_if_asked(settings, expected):
    model = twins()[0].bfloat16()
    with (
        ours(include="mm", **settings),
        nullcontext() if expected else pytest.warns(RuntimeWarning, match="mode='all'"),
    ):
        model(tokens())
    assert layers_that_ran() & PRODUCTS == expected


@torch.no_grad()
def test_torch_compile_takes_the_same_path_in_one_graph():
    model, stock = twins()
    with pytest.warns(RuntimeWarning, match="have not been timed"):
        found = torch.compile(model, backend="eager", fullgraph=True)(tokens(), use_cache=False).logits
    assert_close(found, stock(tokens()).logits)
    assert not layers_that_ran() & PRODUCTS
