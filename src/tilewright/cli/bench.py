"""`tilewright bench`."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

import torch
from rich.console import Console

from tilewright.bench import (
    architectures,
    changing_shapes,
    continuous_batching,
    delta_rule,
    drawn,
    experts,
    fine_tuning,
    fp8_training,
    layers,
    loading,
    model_generation,
    model_inference,
    model_training,
    output,
    overheads,
    packed_products,
    products,
    quantised,
    runner,
    sampler,
    scoreboard,
    scoreboard_output,
    soak,
    vision_models,
    vision_operators,
    waiting,
    workloads,
)
from tilewright.bench.results import Results
from tilewright.bench.runner import Bench, FailedRow, Row
from tilewright.cli.info import versions
from tilewright.core.policy import Mode

_Groups = dict[str, Callable[[Bench], Iterable[Row | FailedRow]]]

_PEER_MODULES = {
    "compile": "torch",
    "fla": "fla",
    "flaggems": "flag_gems",
    "triton_kernels": "triton_kernels",
    "liger": "liger_kernel",
    "torchao": "torchao",
}
_MODEL_GROUPS: _Groups = {
    **model_training.GROUPS,
    **waiting.STARTUP,
    **model_generation.GROUPS,
    **model_inference.GROUPS,
}
# These take minutes, so they are run in pieces, and add to the JSON file where the others replace it.
_ADDING_GROUPS: _Groups = {**scoreboard.GROUPS, **soak.GROUPS}
_PACKAGES = ("transformers", "peft", "liger-kernel", "flash-attn")  # whose versions those groups' figures depend on
_TRANSFORMERS_GROUPS: _Groups = {
    **_ADDING_GROUPS,
    **_MODEL_GROUPS,
    **waiting.GROUPS,
    **changing_shapes.GROUPS,
    **architectures.GROUPS,
    **fine_tuning.GROUPS,
    **fp8_training.GROUPS,
    **quantised.GROUPS,
    **packed_products.GROUPS,
    **loading.GROUPS,
    **delta_rule.GROUPS,
    **sampler.GROUPS,
    **continuous_batching.GROUPS,
    **vision_models.GROUPS,
}
_SEEDED_GROUPS = (
    *_ADDING_GROUPS,
    "layers",
    *model_generation.GROUPS,
    *drawn.GROUPS,
    *waiting.GROUPS,
    *changing_shapes.GROUPS,
    *architectures.GROUPS,
    *fine_tuning.GROUPS,
    *fp8_training.GROUPS,
    *quantised.GROUPS,
    *packed_products.GROUPS,
    *vision_models.GROUPS,
    *vision_operators.GROUPS,
)
_FAMILIES: dict[str, Collection[str]] = {"experts": experts.GROUPS, "models": _MODEL_GROUPS}
_DEFAULT_GROUPS = ("pointwise", "reductions", "backward", "host", "gemm", "swiglu", "overheads")
_GROUPS: _Groups = {
    **workloads.GROUPS,
    **products.GROUPS,
    **experts.GROUPS,
    **_TRANSFORMERS_GROUPS,
    **drawn.GROUPS,
    **layers.GROUPS,
    **vision_operators.GROUPS,
    **overheads.GROUPS,
}


def run_benchmarks(
    groups: Sequence[str],
    mode: Mode,
    peers: Sequence[str],
    json: Path | None,
    chart: Path | None,
    seed: int = 0,
    only: Sequence[str] = (),
) -> None:
    groups = [part for group in groups or _DEFAULT_GROUPS for part in _FAMILIES.get(group, [group])]
    _check_request(groups, peers, json, chart, only)

    console, card = Console(), torch.cuda.get_device_name()
    adds = any(group in _ADDING_GROUPS for group in groups)
    setting = {"card": card, "mode": mode, "seed": seed, "versions": versions() | (_package_versions() if adds else {})}
    results = Results.resume(json, setting) if json and adds else Results(setting)
    bandwidth, flops = runner.ceilings()
    console.print(f"{card}: copy {bandwidth / 1e12:.2f} TB/s, bf16 GEMM {flops / 1e12:.0f} TFLOP/s", highlight=False)
    results.setting["ceilings"] = {"bytes_per_second": bandwidth, "flops_per_second": flops}

    def store(result: Row | FailedRow) -> None:
        results.add(result)
        if json:  # after each figure, so that a run that is cut short keeps them
            results.write(json)

    rows: list[Row] = []
    failures: list[FailedRow] = []
    for group in groups:
        measured, failed = _run_group(console, group, mode, peers, seed, only, store)
        rows, failures = rows + measured, failures + failed
    if only and not (rows or failures):
        raise ValueError(f"no row's name contains {' or '.join(map(repr, only))}")
    if scoreboard.GROUP in groups:
        console.print(scoreboard_output.markdown(results), markup=False, highlight=False, soft_wrap=True)
    if chart and scoreboard.GROUP in groups:
        scoreboard_output.write_chart(chart, results)
    elif chart:
        draw = output.write_sweep if list(groups) == ["widths"] else output.write_chart
        draw(chart, card, [row for row in rows if row.group != "overheads"])
    if failures:
        raise RuntimeError(f"these failed: {'; '.join(f'{failure.group}, {failure.name}' for failure in failures)}")


def _package_versions() -> dict[str, str]:
    return {name: found.version for name in _PACKAGES if (found := next(iter(distributions(name=name)), None))}


def _run_group(
    console: Console,
    group: str,
    mode: Mode,
    peers: Sequence[str],
    seed: int = 0,
    only: Sequence[str] = (),
    store: Callable[[Row | FailedRow], None] = lambda result: None,
) -> tuple[list[Row], list[FailedRow]]:
    results: list[Row | FailedRow] = []
    log = partial(console.print, markup=False, highlight=False, soft_wrap=True)
    try:
        with console.status(f"timing {group}"):
            for result in _GROUPS[group](Bench(group, mode, peers, seed=seed, only=only, log=log, store=store)):
                results.append(result)
                store(result)
                if group in _SEEDED_GROUPS:  # they take minutes, and may be cut short
                    log(output.line(result) if isinstance(result, Row) else _last_line(result))
    except Exception:
        results.append(FailedRow(group, "its remaining rows", traceback.format_exc()))
        store(results[-1])
    rows = [result for result in results if isinstance(result, Row)]
    failures = [result for result in results if isinstance(result, FailedRow)]
    if rows and group in drawn.GROUPS:
        log("\n".join(["", *drawn.summary(rows)]))
    elif rows and group not in _ADDING_GROUPS:
        rows_are_alike = group not in (*overheads.GROUPS, *_TRANSFORMERS_GROUPS)
        console.print(output.table(group, rows, with_geomean=rows_are_alike))
    if any(row.figures for row in rows):
        console.print(output.figures_table(rows))
    for failure in failures:
        log(f"{failure.name} failed:\n{failure.error}")
    return rows, failures


def _last_line(failure: FailedRow) -> str:
    return f"failed {failure.name}: {failure.error.strip().splitlines()[-1]}"


def _check_request(
    groups: Sequence[str], peers: Sequence[str], json: Path | None, chart: Path | None, only: Sequence[str]
) -> None:
    """Refuses a bad request before any time is spent."""
    for kind, names, known in (("group", groups, [*_GROUPS, *_FAMILIES]), ("peer", peers, [*_PEER_MODULES])):
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"there is no {kind} {unknown[0]!r}; choose from {', '.join(known)}")
    if only and not set(groups) <= set(_SEEDED_GROUPS):
        raise ValueError(f"--only chooses among the rows of {', '.join(_SEEDED_GROUPS)}, and of no other group")
    for path in (json, chart):
        if path and not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
    if chart and chart.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--chart takes a .png, .svg or .pdf file, not {chart.name}")
    needs = {f"--peer {peer}": _PEER_MODULES[peer] for peer in peers}
    needs |= {"--chart": "matplotlib"} if chart else {}
    needs |= {f"the {group} group": "transformers" for group in groups if group in _TRANSFORMERS_GROUPS}
    needs |= {"the fine-tuning group": "peft"} if "fine-tuning" in groups else {}
    for option, module in needs.items():
        if find_spec(module) is None:
            raise ValueError(f"{option} needs {module}, which is not installed")
    if not torch.cuda.is_available():
        raise RuntimeError("bench needs a GPU, and PyTorch sees none; `tilewright demo` runs without one")
