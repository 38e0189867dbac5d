"""Every group of `tilewright bench`. Functions are named and not imported, so that `--help` stays instant."""

from __future__ import annotations

from collections.abc import Iterable
from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from tilewright.bench.runner import Bench, FailedRow, Row


class Group(NamedTuple):
    function: str  # as "module:name", within this package
    needs: tuple[str, ...] = ()  # optional packages
    selectable: bool = False  # it is long, so it takes `--only` and prints each row at once
    cumulative: bool = False  # it adds to the JSON file, where the others replace it
    geomean: bool = True  # its rows are alike enough to have one

    def measure(self, bench: Bench) -> Iterable[Row | FailedRow]:
        return resolve_name(f"{__package__}.{self.function}")(bench)


def _with_transformers(function: str, *others: str, selectable: bool = True, cumulative: bool = False) -> Group:
    return Group(function, ("transformers", *others), selectable, cumulative, geomean=False)


_WORKLOADS, _EXPERTS = Group("operators.workloads:measure"), Group("operators.experts:measure")

GROUPS = {
    "pointwise": _WORKLOADS,
    "reductions": _WORKLOADS,
    "backward": _WORKLOADS,
    "widths": _WORKLOADS,
    "host": _WORKLOADS,
    "overheads": Group("operators.overheads:overheads", geomean=False),
    "endurance": Group("operators.overheads:endurance", geomean=False),
    "drawn": Group("operators.drawn:measure", selectable=True),
    "gemm": Group("operators.products:linears"),
    "swiglu": Group("operators.products:swiglu"),
    "products": Group("operators.products:of_models"),
    "products-aligned": Group("operators.products:aligned"),
    "products-dtypes": Group("operators.products:other_dtypes"),
    "packed-products": _with_transformers("operators.packed_products:measure"),
    "experts-forward": _EXPERTS,
    "experts-training": _EXPERTS,
    "experts-wall": _EXPERTS,
    "experts-packed": _EXPERTS,
    "experts-skewed": _EXPERTS,
    "attention": Group("operators.attention:measure"),
    "layers": Group("operators.layers:measure", selectable=True),
    "delta-rule": _with_transformers("operators.delta_rule:measure", selectable=False),
    "sampler": _with_transformers("operators.sampler:measure", selectable=False),
    "vision-operators": Group("operators.vision:operators", selectable=True),
    "convolutions": Group("operators.vision:convolutions", selectable=True),
    "models-training": _with_transformers("models.training:language_models", selectable=False),
    "models-convergence": _with_transformers("models.training:convergence", selectable=False),
    "models-resnet": _with_transformers("models.training:resnet", selectable=False),
    "models-startup": _with_transformers("models.waiting:startup", selectable=False),
    "models-generate": _with_transformers("models.generation:measure"),
    "models-decode": _with_transformers("models.decoding:measure", selectable=False),
    "waiting": _with_transformers("models.waiting:waiting"),
    "changing-shapes": _with_transformers("models.changing_shapes:measure"),
    "architectures": _with_transformers("models.architectures:measure"),
    "continuous-batching": _with_transformers("models.continuous_batching:measure", selectable=False),
    "fine-tuning": _with_transformers("models.fine_tuning:measure", "peft"),
    "fp8-training": _with_transformers("models.fp8_training:measure"),
    "quantised": _with_transformers("models.quantised:measure"),
    "loading": _with_transformers("models.loading:measure", selectable=False),
    "vision-models": _with_transformers("models.vision:steps"),
    "own-kernels": _with_transformers("models.vision:own_kernels"),
    "soak": _with_transformers("models.soak:measure", cumulative=True),
    "scoreboard": _with_transformers("scoreboard.entries:measure", cumulative=True),
}
FAMILIES = {family: [name for name in GROUPS if name.startswith(f"{family}-")] for family in ("experts", "models")}
DEFAULT = ("pointwise", "reductions", "backward", "host", "gemm", "swiglu", "overheads")
# The package that each `--peer` needs.
PEERS = {
    "compile": "torch",
    "fla": "fla",
    "flaggems": "flag_gems",
    "triton_kernels": "triton_kernels",
    "liger": "liger_kernel",
    "torchao": "torchao",
}
