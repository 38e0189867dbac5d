from itertools import count, islice

import pytest
from support import DEVICE, ON_GPU

from tilewright.bench import runner
from tilewright.bench.models import soak
from tilewright.bench.models.subjects import LLAMA
from tilewright.bench.runner import MIB, Bench

pytest.importorskip("transformers")


@pytest.mark.parametrize(("job", "leak_mib"), [("generate", 0), ("fine-tuning", 100), ("LoRA", 0)])
def test_a_short_soak_says_whether_memory_is_flat(job, leak_mib, monkeypatch, slow):
    sizes, stored = count(1000 * MIB, leak_mib * MIB), []
    monkeypatch.setattr(runner, "host_bytes", lambda: next(sizes))
    monkeypatch.setattr(runner, "driver_bytes", lambda device: 0)  # other tests may share the card
    row, *failed = soak.measure(Bench("soak", "all", device=DEVICE, tiny=True, only=[job], store=stored.append))
    assert isinstance(row, runner.Row), row.error
    assert row.served and row.figures["host RSS MiB: after a quarter, and at the end"] == (1000, 1000 + 3 * leak_mib)
    assert [x.notes["memory"] for x in stored[:2]] == ["the run ended after 2", "the run ended after 3"]
    assert any("not flat: host RSS MiB grew by 300" in x.error for x in failed) == bool(leak_mib)
    assert ON_GPU or leak_mib or row.notes["memory"] == "flat"


def test_stock_accepts_every_kind_of_request():
    model = LLAMA.build("cpu", tiny=True).eval()
    for request in islice(soak.requests(Bench("soak", tiny=True), 64), len(soak._OPTIONS)):
        assert model.generate(**request).sequences.size(1) > request["input_ids"].size(1)


@pytest.mark.parametrize("work", [soak.requests, soak.batches])
def test_shapes_change_and_the_largest_comes_first(work):
    shapes = [x["input_ids"].shape for x in islice(work(Bench("soak"), 1000), 200)]
    assert len(set(shapes)) > 150 and max(shape.numel() for shape in shapes) == shapes[0].numel()
