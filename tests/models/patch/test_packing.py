"""Packed and padded batches train as stock does, and no mask of length by length is built for them."""

import copy

import pytest
import torch
from support import DEVICE
from support.families import assert_close, loss_and_gradients, twins
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tilewright as tw

transformers = pytest.importorskip("transformers")
from tiny_models import tiny_config, tiny_model  # noqa: E402

pytestmark = pytest.mark.oldest_transformers
LENGTH = 11


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen, self.reads = set(), 0

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        result = overload(*args, **kwargs or {})
        self.seen |= {tuple(x.shape) for x in tree_leaves(result) if type(x) is torch.Tensor and not x.is_meta}
        self.reads += overload is torch.ops.aten._local_scalar_dense.default
        return result

    def has_square(self):
        return any(shape[-2:] == (LENGTH, LENGTH) for shape in self.seen)


def packed(*rows):
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows]).to(DEVICE)
    return {"input_ids": torch.randint(1, 64, positions.shape, device=DEVICE), "position_ids": positions}


def flattened():
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = collate([{"input_ids": list(range(1, n + 1))} for n in (4, 1, 6)])
    return {name: x.to(DEVICE) if isinstance(x, torch.Tensor) else x for name, x in batch.items() if name != "labels"}


def padded():
    ids = torch.randint(1, 64, (2, LENGTH), device=DEVICE)
    ids[0, 7:] = ids[1, :3] = ids[1, 5] = 0
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


BATCHES = {"flattened": flattened, "rows": lambda: packed([5, 6], [11], [1, 8, 2]), "padded": padded}


@pytest.mark.parametrize(
    ("family", "implementation", "kind"),
    [
        ("llama", "sdpa", "flattened"),
        ("llama", "eager", "rows"),
        ("mistral", "sdpa", "rows"),
        ("qwen3", "sdpa", "padded"),
        ("gpt_oss", "eager", "flattened"),
    ],
)
def test_no_dense_mask_is_built(family, implementation, kind):
    model, stock = twins(family, attn_implementation=implementation, use_cache=False)
    batch = BATCHES[kind]()
    with Shapes() as shapes:
        found = loss_and_gradients(model, **batch)
    assert not shapes.has_square()
    assert_close(found, loss_and_gradients(stock, **batch))
    assert not any(calls.stock for calls in tw.report().modules.values()) and tw.report().modules["model"].fused


def encoders(model_type, **settings):
    stock = tiny_model(transformers.AutoModelForMaskedLM, tiny_config(model_type, **settings)).to(DEVICE).train()
    tw.patch(model := copy.deepcopy(stock))
    return model, stock


@pytest.mark.parametrize(
    ("model_type", "settings", "is_padded"),
    [
        ("bert", {"is_decoder": False}, True),
        ("modernbert", {"local_attention": 4}, True),
        ("modernbert", {"local_attention": 4}, False),
        ("modernbert", {"local_attention": 1}, True),  # each token sees only itself
        ("modernbert", {"local_attention": 2 * (LENGTH - 2)}, False),  # only the two ends do not see each other
    ],
)
def test_no_dense_mask_is_built_for_an_encoder(model_type, settings, is_padded):
    model, stock = encoders(model_type, **settings)
    batch = padded() if is_padded else {"input_ids": padded()["input_ids"]}
    with Shapes() as shapes:
        found = loss_and_gradients(model, **batch)
    assert not shapes.has_square()
    assert_close(found, loss_and_gradients(stock, **batch))
    assert tw.report().ran["tilewright::attention_backward"] == stock.config.num_hidden_layers
    assert {name: calls.reasons for name, calls in tw.report().modules.items() if calls.stock} == {}


@pytest.mark.parametrize("is_padded", [False, True])
def test_an_encoder_makes_of_restarting_positions_what_stock_does(is_padded):
    model, stock = encoders("bert", is_decoder=False)
    batch = packed([5, 6], [3, 8]) | (padded() if is_padded else {})
    with Shapes() as shapes:
        found = loss_and_gradients(model, **batch)
    assert_close(found, loss_and_gradients(stock, **batch))
    assert not (is_padded and shapes.has_square())
    assert tw.report().ran["tilewright::attention_backward"]


@pytest.mark.parametrize("models", [lambda: encoders("bert", is_decoder=False), lambda: twins(use_cache=False)])
def test_a_mask_of_ones_is_read_once_and_keeps_positions_from_packing(models):
    (model, stock), batch = models(), packed([5, 6])
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    assert_close(model(**batch).logits, stock(**batch).logits)
    assert_close(loss_and_gradients(model, **batch), loss_and_gradients(stock, **batch))
    assert tw.report().ran["tilewright::attention_backward"]
    with Shapes() as shapes:
        model(**batch)
    assert shapes.reads == 1


def test_an_encoders_hook_gets_stocks_mask():
    seen, batch, models = [], padded(), encoders("modernbert", local_attention=4)
    for layer in [layer for each in models for layer in each.model.layers]:
        layer.register_forward_pre_hook(lambda _, a, k: seen.append(k["attention_mask"].clone()), with_kwargs=True)
    assert_close(*[each(**batch).logits for each in models])
    ours, stock = torch.stack(seen).chunk(2)
    assert torch.equal(ours, stock) and not torch.equal(stock[0], stock[1])
    assert tw.report().ran["tilewright::attention"]


def test_with_a_cache_the_documents_see_each_other_as_in_stock():
    model, stock = twins()
    batch = flattened() | {"use_cache": True}
    assert_close(model(**batch).logits, stock(**batch).logits)
    assert "model" not in tw.report().modules


@pytest.mark.parametrize("writes", [None, lambda mask: mask, lambda mask: mask.data])
def test_a_hook_may_read_or_write_the_mask(writes):
    def hook(module, args, kwargs):
        mask = kwargs["attention_mask"]
        seen.append(mask.clone())
        if writes:
            writes(mask)[..., 0] = True

    seen, batch, models = [], packed([5, 6]), twins(use_cache=False)
    for each in models:
        each.model.layers[0].self_attn.register_forward_pre_hook(hook, with_kwargs=True)
    assert_close(*[loss_and_gradients(each, **batch) for each in models])
    assert torch.equal(*seen) and tw.report().modules["model.layers.0.self_attn"].fused


def test_checkpointing_survives_a_later_layer_that_reads_the_mask():
    batch, models = packed([5, 6]), twins(use_cache=False, num_hidden_layers=2)
    for each in models:
        each.train().gradient_checkpointing_enable({"use_reentrant": False})
        last = each.model.layers[1].self_attn
        last.register_forward_pre_hook(lambda _, a, k: k["attention_mask"].sum() is None or None, with_kwargs=True)
    assert_close(*[loss_and_gradients(each, **batch) for each in models])
    assert tw.report().ran["tilewright::attention_backward"] == 2


def test_reentrant_checkpointing_drops_the_same_weights_again():
    """GPT-2 passes its mask by position, so the checkpoint detaches it."""
    model, batch, found = twins("gpt2", use_cache=False)[0].train(), packed([5, 6], [3, 8]), []
    for _ in range(2):
        torch.manual_seed(1)
        with Shapes() as shapes:
            found.append(loss_and_gradients(model, **batch))
        assert not shapes.has_square()
        model.gradient_checkpointing_enable({"use_reentrant": True})
    assert_close(*found)
    assert tw.report().ran["tilewright::attention_backward"] == 2


def test_a_replaced_mask_function_runs(monkeypatch):
    (model, stock), batch = twins(use_cache=False), packed([5, 6])
    model(**batch)
    monkeypatch.setattr(transformers.masking_utils, "causal_mask_function", lambda b, h, q, k: k <= q + 9 * (q > 8))
    assert_close(model(**batch).logits, stock(**batch).logits)
    assert "replaced" in str(tw.report().modules["model"].reasons)


def test_attention_in_chunks_keeps_its_own_mask():
    sizes = {"attention_chunk_size": 9, "num_local_experts": 2, "intermediate_size_mlp": 32}
    (model, stock), batch = twins("llama4_text", use_cache=False, **sizes), packed([10, 1])
    assert_close(model(**batch).logits, stock(**batch).logits)
    assert "more than padding" in str(tw.report().modules["model"].reasons)


def test_the_loss_computes_no_logits_for_ignored_labels():
    (model, stock), batch = twins(vocab_size=67), padded()
    with Shapes() as shapes:
        found = loss_and_gradients(model.train(), **batch)
    assert (13, 67) in shapes.seen and not {(2 * LENGTH, 67), (2, LENGTH, 67)} & shapes.seen
    assert_close(found, loss_and_gradients(stock, **batch))
