import pytest
import torch
from rich.console import Console
from support import DEVICE, ON_GPU

from tilewright.bench import model_training, model_trials, models, runner
from tilewright.bench.model_trials import Bench
from tilewright.cli import bench as command

pytest.importorskip("transformers")
ROWS = {"models-training": 5, "models-convergence": 2, "models-resnet": 2, "models-startup": 2, "models-decode": 7}


@pytest.mark.filterwarnings("ignore:Tilewright.*batch")
@pytest.mark.parametrize("group", models.GROUPS)
def test_each_group_runs_when_tiny(group, request):
    if ON_GPU or not request.config.getoption("--every-sample"):
        pytest.skip("runs in the interpreter, with --every-sample")
    rows = list(models.measure(Bench(group, "all", device=DEVICE, tiny=True)))
    assert [row.error for row in rows if isinstance(row, runner.Failure)] == []
    assert len(rows) == ROWS[group] and all(row.stock_us > 0 and row.ours_us > 0 for row in rows)


@pytest.mark.parametrize("wrong", [[torch.tensor(2.1), torch.ones(4)], [torch.tensor(2.0), torch.eye(4)[0]]])
def test_a_wrong_loss_or_gradient_is_never_timed(wrong):
    with pytest.raises(runner.WrongResult, match="step differs from stock"):
        model_trials.compare("step", wrong, [torch.tensor(2.0), torch.ones(4)])


def test_a_peer_leaves_no_trace_on_the_model():
    norm = torch.nn.RMSNorm(4, eps=1.0)
    with model_training._restored(norm):
        norm.eps, norm.forward = 2.0, None
    assert norm.eps == 1.0 and "forward" not in vars(norm)


def test_a_failure_costs_no_other_row_its_figures(monkeypatch):
    def trials(bench):
        yield "first", lambda: 1 / 0
        yield "second", lambda: runner.Row(bench.group, "second", 30.0, 10.0)
        raise MemoryError("no room for the next model")

    monkeypatch.setitem(models.GROUPS, "models-decode", trials)
    console = Console(record=True, width=120)
    rows, failures = command._run_group(console, "models-decode", "fast", [])
    assert [row.name for row in rows + failures] == ["second", "first", "its remaining rows"]
    text = console.export_text()
    assert "3.00x" in text and "ZeroDivisionError" in text and "no room for the next model" in text
