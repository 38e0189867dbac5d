import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import scoreboard_table
import time_unsloth
import torch
from support import DEVICE

from tilewright.bench import rivals, runner
from tilewright.bench.catalogue import Group
from tilewright.bench.models.checks import float32_reference, in_float32
from tilewright.bench.models.subjects import QWEN3_30B, random_tokens
from tilewright.bench.results import Results
from tilewright.bench.runner import Bench, FailedRow, Row
from tilewright.bench.scoreboard import entries, output
from tilewright.cli import bench as command

pytest.importorskip("transformers")
LLAMA, _, MOE, SERVING, PACKED, LORA, JOINED, ENCODER, RESNET = entries.ENTRIES
WIN = Row("scoreboard", LLAMA, 14e3, 1e3, peers_us={"static": 4e3})
LOSS = Row("scoreboard", LORA, 900e3, 400e3, peers_us={"compile": 300e3, "Liger": None}, notes={"Liger": "it broke"})


@pytest.mark.parametrize("name", entries.ENTRIES)
def test_each_job_is_checked_and_timed_when_tiny(name, monkeypatch, request):
    if name not in (LLAMA, PACKED, ENCODER):
        request.getfixturevalue("slow")
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    # It would keep the function that was not compiled.
    monkeypatch.setattr("transformers.integrations.flex_attention.WrappedFlexAttention._instance", None)
    monkeypatch.setitem(sys.modules, "liger_kernel", None)
    stored = []
    (row,) = entries.measure(Bench("scoreboard", "all", device=DEVICE, tiny=True, only=[name], store=stored.append))
    assert isinstance(row, Row), row.error
    assert row.ours_us > 0 and len(stored) == len(row.peers_us) > 0
    for rival, us in row.peers_us.items():
        if "Liger" in rival:
            assert us is None and row.notes[rival] == "liger_kernel is not installed"
        elif "FlexAttention" not in rival and rival != "stock's continuous batching":  # no CPU backward; may be stopped
            assert us and rival not in row.notes, row.notes


def test_the_reference_without_a_copy_equals_the_one_with_and_leaves_the_model_as_it_was():
    model = QWEN3_30B.build(DEVICE, tiny=True).eval().requires_grad_(False)
    tokens, addresses = random_tokens(model, 2, 5), [x.data_ptr() for x in model.parameters()]
    reference = float32_reference(model, lambda model: model(tokens).logits)
    torch.testing.assert_close(reference.float32, in_float32(model, lambda model: model(tokens).logits))
    assert [x.data_ptr() for x in model.parameters()] == addresses
    assert torch.equal(model(tokens).logits, reference.stock)


def test_the_compile_peer_takes_the_layers_and_the_loss_and_gives_them_back(monkeypatch):
    model, compiled = QWEN3_30B.build(DEVICE, tiny=True).train(), []
    loss, attributes = model.loss_function, [set(vars(x)) for x in model.modules()]
    monkeypatch.setattr(torch, "compile", lambda function, **options: compiled.append(function) or print)
    with rivals.compiled_by_layer(model):
        assert model.loss_function is print and [compiled[0].__self__, compiled[1]] == [*model.model.layers, loss]
    assert [set(vars(x)) for x in model.modules()] == attributes


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs the command on a stand-in card, with jobs whose rivals are given. Returns the file's results."""

    def run(jobs, card="A", group="scoreboard"):
        def measure(bench):
            return (rivals.time_rivals(bench, Row(group, name, 8.0, 2.0), timers) for name, timers in jobs.items())

        monkeypatch.setattr(Group, "measure", staticmethod(measure))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: card)
        monkeypatch.setattr(command, "_check_request", lambda *_: None)
        monkeypatch.setattr(runner, "ceilings", lambda: (1.0, 1.0))
        command.run_benchmarks([group], "fast", [], tmp_path / "results.json", None)
        return Results.read(tmp_path / "results.json")

    return run


def interrupt():
    raise KeyboardInterrupt


def test_runs_add_up_and_one_that_is_cut_short_keeps_its_figures(run, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run({LLAMA: {"quick": lambda: 4.0, "broken": lambda: 1 / 0, "slow": interrupt}})
    first, second = run({LORA: {}}).rows
    assert (first.name, second.name) == (LLAMA, LORA)
    assert first.peers_us == {"quick": 4.0, "broken": None, "slow": None}
    assert first.notes == {"broken": "failed with ZeroDivisionError: division by zero", "slow": rivals.UNFINISHED}

    first, _ = run({LLAMA: {"slow": lambda: 3.0}}).rows
    assert first.peers_us == {"slow": 3.0, "quick": 4.0} and first.notes == {
        "quick": "timed in an earlier run than ours"
    }


def test_another_card_is_refused_and_other_groups_still_replace_the_file(run):
    run({LLAMA: {}})
    with pytest.raises(ValueError, match="its card is A, and this run's is B"):
        run({LORA: {"never": interrupt}}, card="B")
    assert [row.name for row in run({"add": {}}, card="B", group="pointwise").rows] == ["add"]


def test_a_released_file_opens_and_others_are_refused(tmp_path):
    released = Path(__file__).parent.parent / "released" / "frozen" / "benchmarks-v1.json"
    (row,) = Results.read(released).rows
    assert row.ranked_rivals == [("compile", 3.0), ("stock", 4.0)] and row.figures == {"error": (0.5, 0.25)}
    for text, reason in [("[", "Expecting"), ("{}", "no 'version'"), (json.dumps({"version": 2}), "its version is 2")]:
        (tmp_path / "other.json").write_text(text)
        with pytest.raises(ValueError, match=f"is not a file of benchmark results: .*{reason}"):
            Results.read(tmp_path / "other.json")


def test_the_page_and_the_chart_show_a_loss_and_whatever_is_missing(tmp_path):
    pytest.importorskip("matplotlib")
    file, page, chart = tmp_path / "results.json", tmp_path / "page.md", tmp_path / "chart.svg"
    Results({"card": "X1"}, [LOSS, WIN], [FailedRow("scoreboard", MOE, "Traceback\nMemoryError: full\n")]).write(file)
    page.write_text("No markers")
    with pytest.raises(ValueError, match="the page needs a line"):
        scoreboard_table.rewrite(file, page, chart)
    page.write_text(f"Before\n{output.START}\nold\n{output.END}\nAfter\n")
    scoreboard_table.rewrite(file, page, chart)
    lines = page.read_text().replace("\N{MULTIPLICATION SIGN}", "x").splitlines()
    assert (lines[0], lines[-1]) == ("Before", "After") and "old" not in lines and "On one X1" in lines[3]
    assert lines[7:9] == [
        f"| {LLAMA} | token | 1.00 | static | 4.00 | **4.00x** | stock 14.0 |",
        f"| {LORA} | step | 400 | compile | 300 | **0.75x, a loss** | stock 900; Unsloth not timed; "
        "Unsloth on joined rows not timed; Liger not timed |",
    ]
    assert {
        f"- {MOE}: the last run failed with `MemoryError: full`.",
        f"- {RESNET}: not run.",
        f"- Liger ({LORA}): it broke.",
        f"- Unsloth ({LORA}): not run.",
    } <= set(lines)
    assert all(text in chart.read_text() for text in ("X1", "0.75", "4.00", "compile: 300", "were not timed"))


def test_unsloth_joins_the_lora_rows_and_its_absence_is_recorded(tmp_path, monkeypatch):
    file = tmp_path / "results.json"
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "A")
    monkeypatch.setattr(sys, "argv", ["time_unsloth.py", "qwen3-8b", "--json", str(file)])
    monkeypatch.setattr(time_unsloth, "run", lambda *_: __import__("no_unsloth"))
    with pytest.raises(ValueError, match="has no LoRA row"):
        time_unsloth.main()
    Results({"card": "A"}, [LOSS, replace(WIN, name=JOINED)]).write(file)
    time_unsloth.record(file, "padding-free", 5.0, "apart")
    with pytest.raises(ModuleNotFoundError):
        time_unsloth.main()
    padded, joined = Results.read(file).rows
    assert padded.peers_us["Unsloth"] is None and padded.notes["Unsloth"] == "no_unsloth is not installed"
    assert padded.ranked_rivals[0] == ("Unsloth on joined rows", 5.0) and joined.peers_us["Unsloth"] == 5.0
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "B")
    with pytest.raises(ValueError, match="its card is A"):
        time_unsloth.record(file, "padded", 4.0, "apart")


def test_the_docs_table_is_that_of_the_stored_results():
    docs = Path(__file__).parents[2] / "docs"
    page = (docs / "benchmarks.md").read_text(encoding="utf-8")
    assert output.with_table(page, Results.read(docs / "scoreboard.json")) == page
