"""`generate_batch` on a patched model against stock's. On a GPU ours runs as CUDA graphs, and asynchronously."""

import copy
import gc
import pickle
import weakref
from types import SimpleNamespace

import pytest
import torch
from support import DEVICE, ON_GPU
from support.families import stock_model

import tilewright as tw

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.oldest_transformers

FIELDS = transformers.ContinuousBatchingConfig.__dataclass_fields__
PAGE_SIZE = "page_size" if "page_size" in FIELDS else "block_size"
PROMPTS = [[5, 9, 33, 2, 60, 7, 7, 41, 12, 3, 18], [8], [40, 21, 6, 11]]
SLIDING = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}


def twins(family="llama", attention=None, **changes):
    stock = stock_model(family, **changes).eval()
    if attention:
        stock.set_attn_implementation(attention)
    model = copy.deepcopy(stock)
    tw.patch(model)
    return model, stock


def batching(**options):
    sizes = {PAGE_SIZE: 4, "num_blocks": 32, "max_batch_tokens": 8, "return_logprobs": True}
    return transformers.ContinuousBatchingConfig(**sizes | options)


def generate(model, prompts=PROMPTS, tokens=3, sampling=None, persistent=False, **options):
    config = transformers.GenerationConfig(max_new_tokens=tokens, eos_token_id=-1, **sampling or {"do_sample": False})
    results = model.generate_batch(prompts, config, batching(**options), persistent_manager=persistent).values()
    assert [result.error for result in results] == [None] * len(prompts)
    return [x.generated_tokens for x in results], torch.tensor([x.logprobs for x in results])


def assert_same(actual, expected):
    assert actual[0] == expected[0]
    torch.testing.assert_close(actual[1], expected[1], rtol=1e-3, atol=1e-3)


def paged_calls():
    return tw.report(reset=True).ran.get("tilewright::paged_attention", 0)


def reasons(name="continuous batching"):
    return " ".join(tw.report().modules[name].reasons)


@pytest.fixture
def graphs(monkeypatch):
    """The shapes that were captured. Without a GPU, a replay runs the padded step again."""
    from tilewright.models.generation.paged_batches import Batches
    from tilewright.models.generation.paged_runner import Runner

    shapes, real = [], Runner._capture

    def capture(runner, model):
        shapes.append(runner._batches.shape)
        return real(runner, model) if ON_GPU else SimpleNamespace(replay=lambda: runner._step(model))

    monkeypatch.setattr(Runner, "_capture", capture)
    if not ON_GPU:
        monkeypatch.setattr(Batches, "uses_graph", lambda self, is_mixed: True)
    return shapes


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {}), ("mistral", {}), ("qwen3", SLIDING), ("gpt_oss", SLIDING), ("gemma2", SLIDING)],
)
@pytest.mark.share(2)
def test_chunked_prompts_and_decoding_give_stocks_tokens(family, changes):
    model, stock = twins(family, **changes)
    assert_same(generate(model), generate(stock))
    assert tw.report().modules["continuous batching"].fused == 1
    assert "continuous batching's graphs" not in tw.report().modules and paged_calls()


def test_padded_asynchronous_steps_under_the_switch(graphs):
    model, stock = twins("qwen3", **SLIDING)
    expected = generate(stock, tokens=4)
    with tw.enabled(device=DEVICE, include=None if ON_GPU else []):
        assert_same(generate(model, tokens=4, use_async_batching=True), expected)
    assert sorted(graphs) == [(1, 1, False), (2, 2, False), (3, 3, False), (8, 3, True)] and paged_calls()


def test_scores_are_capped_as_in_generate():
    """Stock's paged functions drop the cap."""
    model, stock = twins("gemma2", "eager", attn_logit_softcapping=0.5, **SLIDING)
    ids = torch.tensor(PROMPTS[:1], device=DEVICE)
    expected = stock(ids).logits[0, -1].log_softmax(0).max(0)
    assert_same(generate(model, PROMPTS[:1], 1), ([[expected.indices.item()]], expected.values.cpu().view(1, 1)))
    assert paged_calls()


def test_a_kept_manager_shares_prefixes_and_follows_new_weights():
    model, stock = twins()
    prompts = [PROMPTS[0][:8] + [9], PROMPTS[0][:8]]
    # With asynchronous batching, transformers does not share the pages of a request that ends at its first token.
    generate(model, PROMPTS[:1] * 2, 1, persistent=True, use_async_batching=False)
    manager = model._cached_continuous_batching_manager
    cache, matched = manager.batch_processor.cache, []
    search = cache.search_prefix_match
    cache.search_prefix_match = lambda *args: matched.append(search(*args)) or matched[-1]
    for each in (model, stock):
        each.model.norm.weight = torch.nn.Parameter(each.model.norm.weight.flip(0))
    assert_same(generate(model, prompts, persistent=True), generate(stock, prompts))
    assert len(matched) == 2 and max(matched) == 8 and paged_calls()
    assert bool(manager.batch_processor.inputs_and_outputs.graphs) == ON_GPU


@pytest.mark.parametrize("is_async", [False, True])
def test_a_full_cache_evicts_requests(is_async):
    model, stock = twins()
    prompts, options = [[3, 4, 5], [9, 8, 7], [1, 2, 6]], {"tokens": 7, "safety_margin": 0.0}
    actual = generate(model, prompts, num_blocks=5, use_async_batching=is_async, **options)
    assert actual[0] == generate(stock, prompts, **options)[0]
    assert paged_calls()


def test_a_server_captures_ahead_and_streams(graphs):
    model, stock = twins()
    config = transformers.GenerationConfig(max_new_tokens=3, do_sample=False)
    options = batching(max_requests_per_batch=2, use_async_batching=True)
    with model.continuous_batching_context_manager(config, continuous_batching_config=options) as manager:
        assert graphs == [(8, 2, True), (2, 2, False), (1, 1, False)]
        for prompt, expected in zip(PROMPTS, generate(stock)[0]):
            *_, last = manager.request_id_iter(manager.add_request(prompt, streaming=True))
            assert last.generated_tokens == expected
    assert len(graphs) == 3 and paged_calls()


def test_the_cache_is_sized_from_free_memory():
    model, stock = twins()
    options = {"num_blocks": None, "max_memory_percent": 0.002, PAGE_SIZE: 256}
    assert_same(generate(model, tokens=1, **options), generate(stock, tokens=1))
    assert paged_calls()


def test_sampling_without_graphs_draws_stocks_tokens():
    sampling = {"do_sample": True, "temperature": 1.5, "top_k": 20, "top_p": 0.9, "num_return_sequences": 2}
    results = []
    for model in twins():
        manager = model.init_continuous_batching(
            transformers.GenerationConfig(max_new_tokens=3, **sampling),
            batching(seed=3, use_cuda_graph=False, per_request_processors=True),
        )
        manager.add_requests([PROMPTS[1], PROMPTS[2]])  # before the loop starts, so that the batches are the same
        manager.start()
        results.append({x.request_id: x.generated_tokens for x in [manager.get_result(timeout=120) for _ in range(4)]})
        assert not manager.batch_processor.model_runner.pad_inputs
        manager.stop()
    assert results[0] == results[1] and paged_calls()


def test_sampling_from_one_token_is_greedy(graphs):
    model, stock = twins()
    sampling = {"do_sample": True, "top_k": 1, "temperature": 0.7}
    assert generate(model, sampling=sampling, per_request_processors=True)[0] == generate(stock)[0]
    assert graphs and paged_calls()


def test_batch_invariance(slow):
    model = twins("qwen3", **SLIDING)[0].bfloat16()
    with tw.enabled(batch_invariant=True, device=DEVICE):
        together, alone = generate(model, tokens=2), generate(model, PROMPTS[:1], 2, max_batch_tokens=16)
    assert together[0][:1] == alone[0] and torch.equal(together[1][:1], alone[1]) and paged_calls()


def test_verify_checks_each_call():
    model, stock = twins()
    with tw.verify(include=[], device=DEVICE) as verification:
        actual = generate(model, tokens=2)
    assert_same(actual, generate(stock, tokens=2))
    assert verification.agreed["tilewright::paged_attention"]


def test_a_chosen_attention_runs_stock_and_is_reported():
    model, stock = twins(attention="paged|eager")
    assert_same(generate(model, tokens=1), generate(stock, tokens=1))
    assert "paged|eager" in reasons() and not paged_calls()


def test_a_layer_that_is_not_ours_runs_stock_and_is_reported():
    model, stock = twins()
    attention = model.model.layers[0].self_attn
    attention.forward = type(attention).forward.__get__(attention)
    assert_same(generate(model, tokens=1), generate(stock, tokens=1))
    assert "Tilewright's attention" in reasons() and not paged_calls()


@pytest.mark.parametrize("cause", ["hook", "waits"])
def test_graphs_are_off_where_they_would_be_wrong(cause):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model, stock = twins(**{"rope_parameters": rope} if cause == "waits" else {})
    if cause == "hook":
        model.lm_head.register_forward_hook(lambda *_: None)
    assert_same(generate(model, tokens=2), generate(stock, tokens=2))
    assert cause in reasons("continuous batching's graphs") and paged_calls()


def test_nothing_is_left_changed():
    stock = stock_model().eval()
    model, config = copy.deepcopy(stock), batching()
    before, patch = (set(vars(model)), model.config.to_dict(), copy.copy(config)), tw.patch(model)
    with model.continuous_batching_context_manager(continuous_batching_config=config, persistent_manager=True):
        assert model.config._attn_implementation == "sdpa"
    patch.undo()
    assert (set(vars(model)), model.config.to_dict(), config) == before
    paged_calls()
    assert_same(generate(model, tokens=1), generate(stock, tokens=1))
    assert not paged_calls()


def test_stopping_frees_the_cache(monkeypatch):
    for name, stub in {"get_freeze_count": int, "freeze": int, "unfreeze": int}.items():  # the suite's own is frozen
        monkeypatch.setattr(gc, name, stub)
    with twins()[0].continuous_batching_context_manager(continuous_batching_config=batching()) as manager:
        manager.add_request(PROMPTS[1], max_new_tokens=1)
        pages = weakref.ref(manager.batch_processor.inputs_and_outputs.layers[0].tensors[0])
    assert pages() is None and paged_calls()


def test_copies_and_pickles():
    model, stock = twins()
    expected, copied, loaded = generate(stock, tokens=1), copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    generate(model, tokens=1)
    freed = weakref.ref(model)
    del model
    gc.collect()
    assert freed() is None
    for each, is_ours in [(copied, True), (loaded, False)]:
        paged_calls()
        assert_same(generate(each, tokens=1), expected)
        assert bool(paged_calls()) == is_ours
