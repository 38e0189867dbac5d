import json
import subprocess
from types import SimpleNamespace

import pytest
import torch
from rich.console import Console
from support import DEVICE
from support.moe_models import tokens

import tilewright as tw
from tilewright.bench import first_generate, model_inference, model_training, models, runner
from tilewright.bench.model_subjects import LLAMA
from tilewright.bench.models import Reference
from tilewright.bench.runner import Bench
from tilewright.cli import bench as command
from tilewright.runtime.switch import current_settings
from tilewright.tuning import timing

pytest.importorskip("transformers")
ROWS = {"models-training": 5, "models-convergence": 2, "models-resnet": 2, "models-startup": 2, "models-decode": 7}


@pytest.mark.filterwarnings("ignore:Tilewright.*batch")
@pytest.mark.parametrize("group", command._MODEL_GROUPS)
def test_each_group_runs_when_tiny(group, monkeypatch, capsys, request):
    def in_this_process(command, **options):
        """A process with empty caches would build the native module again."""
        try:
            first_generate.main(*json.loads(command[-1]))
        finally:
            tw.disable()
        return subprocess.CompletedProcess(command, 0, capsys.readouterr().out)

    if not request.config.getoption("--every-sample"):
        monkeypatch.setattr(model_inference, "subprocess", SimpleNamespace(run=in_this_process))
    monkeypatch.setattr(timing, "wall_time", lambda calls: [calls[0](), 1.0][1])
    monkeypatch.setattr(timing, "model_time", lambda call, repeats: 1.0)
    rows = list(command._GROUPS[group](Bench(group, "all", device=DEVICE, tiny=True)))
    assert [row.error for row in rows if isinstance(row, runner.FailedRow)] == []
    assert len(rows) == ROWS[group] and all(row.stock_us > 0 and row.ours_us > 0 for row in rows)


@pytest.mark.parametrize("place", [0, 1], ids=["loss", "gradient"])
def test_a_result_scaled_by_three_quarters_is_never_timed(place):
    def step(model):
        results = list(model_training._language_step(tokens(), model))
        if current_settings():
            results[place] = results[place] * 0.75
        return results

    model = LLAMA.build(DEVICE, tiny=True).train()
    with pytest.raises(runner.WrongResult, match=r"step: our result .* differs from float32 by 2\d"):
        models.check_model(Bench("group", device=DEVICE), "step", model, step, "patch and enable")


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
    with model_training._restored(norm):
        norm.eps, norm.forward = 2.0, None
    assert norm.eps == 1.0 and "forward" not in vars(norm)


def test_a_failure_costs_no_other_row_its_figures(monkeypatch):
    def trials(bench):
        yield bench.attempt("first", lambda *_: 1 / 0)
        yield bench.attempt("second", lambda _, name: runner.Row(bench.group, name, 30.0, 10.0))
        raise MemoryError("no room for the next model")

    monkeypatch.setitem(command._GROUPS, "models-decode", trials)
    console = Console(record=True, width=120)
    rows, failures = command._run_group(console, "models-decode", "fast", [])
    assert [row.name for row in rows + failures] == ["second", "first", "its remaining rows"]
    text = console.export_text()
    assert "3.00x" in text and "ZeroDivisionError" in text and "no room for the next model" in text
