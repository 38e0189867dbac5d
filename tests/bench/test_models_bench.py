import itertools
import json
import sys
from random import Random

import pytest
import torch
from rich.console import Console
from support import DEVICE
from support.moe_models import tokens

import tilewright as tw
from tilewright.bench import fresh_process, rivals, runner
from tilewright.bench.catalogue import FAMILIES, GROUPS
from tilewright.bench.models import checks, decoding, training, waiting
from tilewright.bench.models.checks import Reference
from tilewright.bench.models.jobs import JOBS
from tilewright.bench.models.subjects import LLAMA
from tilewright.bench.runner import Bench
from tilewright.cli import bench as command
from tilewright.runtime.switch import current_settings
from tilewright.tuning import timing

pytest.importorskip("transformers")
ROWS = {"models-training": 5, "models-convergence": 2, "models-resnet": 2, "models-startup": 2, "models-decode": 8}
ROWS |= {"changing-shapes": 4, "architectures": 4, "fine-tuning": 15, "models-generate": 2}


@pytest.fixture
def untimed(monkeypatch, request):
    def in_this_process(command, log):
        """A process with empty caches would build the native module again."""
        try:
            return json.loads(json.dumps(fresh_process.measure(fresh_process.parse(command[3:]), log)))
        finally:
            tw.disable()
            torch.backends.cuda.enable_cudnn_sdp(True)

    if not request.config.getoption("--every-sample"):
        monkeypatch.setattr(waiting, "figures_of", in_this_process)
    falling = itertools.count(1e6, -1.0)  # a step's time is the difference of two calls
    monkeypatch.setattr(timing, "wall_time", lambda calls: [calls[0](), next(falling)][1])
    monkeypatch.setattr(timing, "model_time", lambda call, repeats: 1.0)


def _rows(group, **settings):
    rows = list(GROUPS[group].measure(Bench(group, "all", device=DEVICE, tiny=True, **settings)))
    assert [row.error for row in rows if isinstance(row, runner.FailedRow)] == []
    assert all(row.stock_us > 0 and row.ours_us > 0 for row in rows)
    assert all(row.served or "wait=False" in row.name for row in rows)  # that may end before a kernel is ready
    return rows


@pytest.mark.filterwarnings("ignore:Tilewright.*batch")
@pytest.mark.parametrize("group", [*FAMILIES["models"], "changing-shapes", "architectures", "fine-tuning"])
@pytest.mark.share(1)
def test_each_group_runs_when_tiny(group, untimed, request):
    if group in ("models-decode", "models-convergence", "changing-shapes", "architectures", "fine-tuning"):
        request.getfixturevalue("slow")
    only = ["Llama-1B, batch 1", "Llama-1B, a new"] if group == "models-generate" else []
    assert len(_rows(group, only=only)) == ROWS[group]


@pytest.mark.parametrize(("group", "row"), [("changing-shapes", "prefill"), ("fine-tuning", "Gemma3")])
@pytest.mark.share(1)
def test_one_row_of_a_long_group_runs_alone(group, row, untimed):
    assert len(_rows(group, only=[row])) == 1


@pytest.mark.parametrize("variant", ["empty", "cached", "no-wait", "warmed"])
def test_each_way_of_waiting_runs_alone(variant, untimed, slow):
    lines = []
    (row,) = _rows("waiting", only=[fresh_process.VARIANTS[variant]], log=lines.append)
    assert "later requests over 1 s" in row.figures and ("tw.warm, s" in row.figures) == (variant == "warmed")
    ran = [line.partition(":")[0] for line in lines if "first request" in line]
    assert ran == ["empty"] * (variant == "cached") + [variant, "stock"]


def test_a_fresh_process_reports_its_progress_and_its_figures(slow):
    lines = []
    arguments = ["cached", "--tiny", "--requests=1", "--mode=all", f"--device={DEVICE}"]
    figures = waiting.figures_of([sys.executable, "-m", fresh_process.__name__, *arguments], lines.append)
    assert figures["served"] and figures["first_compiles"] > 0 and len(figures["seconds"]) == 1
    assert len(lines) == 1 and "first request" in lines[0]


def test_a_fresh_process_that_fails_gives_its_error():
    with pytest.raises(RuntimeError, match="ended with 1: no memory"):
        waiting.figures_of([sys.executable, "-c", "raise SystemExit('no memory')"], print)


def test_the_waiting_requests_are_seeded_left_padded_and_of_many_shapes():
    def masks(seed):
        return [request["attention_mask"] for request in JOBS["waiting"].requests(Random(seed), 100, False)]

    first = masks(0)
    assert len(first) == 61 and len({mask.shape for mask in first}) > 55
    assert all(map(torch.equal, first, masks(0))) and not all(map(torch.equal, first, masks(1)))
    for mask in first:
        assert 1 <= len(mask) <= 12 and mask.shape[1] <= 1500
        assert mask[:, -20:].all() and (mask.diff() >= 0).all()


@pytest.mark.parametrize("place", [0, 1], ids=["loss", "gradient"])
def test_a_result_scaled_by_three_quarters_is_never_timed(place):
    def step(model):
        results = list(training._language_step(tokens(), model))
        if current_settings():
            results[place] = results[place] * 0.75
        return results

    model = LLAMA.build(DEVICE, tiny=True).train()
    with pytest.raises(runner.WrongResult, match=r"step: our result .* differs from float32 by 2\d"):
        checks.check_model(Bench("group", device=DEVICE), "step", model, step, "patch and enable")


def test_the_check_allows_twice_stocks_error_and_sees_a_wrong_scale_under_any_noise():
    exact, stocks_noise, noise = torch.randn(3, 10_000)
    for error in (0.02, 0.2):
        reference = Reference(exact + error * stocks_noise, exact)
        reference.check("step", exact + 1.5 * error * noise)
        for wrong in (exact + 3 * error * noise, 0.75 * (exact + error * noise), exact * torch.nan):
            with pytest.raises(runner.WrongResult):
                reference.check("step", wrong)


def test_a_peer_leaves_no_trace_on_the_model():
    norm = torch.nn.RMSNorm(4, eps=1.0)
    with rivals.restored(norm):
        norm.eps, norm.forward = 2.0, None
    assert norm.eps == 1.0 and "forward" not in vars(norm)


def test_a_failure_costs_no_other_row_its_figures(monkeypatch):
    def trials(bench):
        yield bench.attempt("first", lambda *_: 1 / 0)
        yield bench.attempt("second", lambda _, name: runner.Row(bench.group, name, 30.0, 10.0))
        raise MemoryError("no room for the next model")

    monkeypatch.setattr(decoding, "measure", trials)
    console = Console(record=True, width=120)
    rows, failures = command._run_group(console, "models-decode", "fast", [])
    assert [row.name for row in rows + failures] == ["second", "first", "its remaining rows"]
    text = console.export_text()
    assert "3.00x" in text and "ZeroDivisionError" in text and "no room for the next model" in text
