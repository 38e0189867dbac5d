import pytest
from support import DEVICE

from tilewright.bench import rivals, runner
from tilewright.bench.models import continuous_batching
from tilewright.bench.models.continuous_batching import Request
from tilewright.bench.models.subjects import LLAMA

pytest.importorskip("transformers")


def test_both_sides_serve_the_requests_when_small(slow):
    (row,) = continuous_batching.measure(runner.Bench("continuous-batching", device=DEVICE, tiny=True))
    assert isinstance(row, runner.Row), row.error
    assert min(row.figures["output tokens/s"]) > 0


def test_padded_batches_are_sorted_by_answer_and_padded_on_the_left(monkeypatch):
    monkeypatch.setattr(continuous_batching, "_PADDED_BATCH", 2)
    first, second = continuous_batching.padded_batches([Request([1], 9), Request([0], 2), Request([3, 4], 5)], "cpu")
    assert first["input_ids"].tolist() == [[0, 0], [3, 4]] and first["attention_mask"].tolist() == [[0, 1], [1, 1]]
    assert (first["max_new_tokens"], second["max_new_tokens"]) == (5, 9)


@pytest.mark.oldest_transformers
def test_a_manager_that_is_too_slow_is_stopped():
    model, requests = LLAMA.build(DEVICE, tiny=True).eval(), [Request([1, 2], 1), Request([3, 4], 1500)]
    with pytest.raises(rivals.TooSlow, match=r"with [01] of 2 requests done"):
        continuous_batching.serve(model, requests, limit_s=0, num_blocks=16, max_batch_tokens=16)
    assert model.config._attn_implementation == "sdpa"
