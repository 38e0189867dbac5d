"""Patches a tiny model of every causal-LM type in transformers, and compares it with stock.

    python scripts/model_table.py                  writes docs/reference/model-types.md
    python scripts/model_table.py gemma3_text gpt2 prints the rows of these types

It exits with 1 if any differs from stock.
"""

from __future__ import annotations

import argparse
import copy
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from tiny_models import text_inputs, tiny_config, tiny_model
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import tilewright as tw

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
# Each column, and words that the names of its operators have.
PARTS = {
    "attention": ("attention",),
    "rotary": ("rope", "rotate"),
    "norm": ("norm",),
    "MLP": ("glu", "activat"),
    "router": ("route",),
    "experts": ("experts", "grouped"),
    "delta rule": ("delta",),
    "loss": ("cross_entropy",),
}
_PAGE = Path(__file__).parents[1] / "docs" / "reference" / "model-types.md"
_TOLERANCE = 2e-3  # of a tensor's norm, in float32


class Row(NamedTuple):
    model_type: str
    fused: set[str]  # the parts whose kernels ran
    difference: str | None


def results_of(model: Any, inputs: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Of a training step."""
    torch.manual_seed(0)
    output = model.train()(**inputs)
    output.loss.backward()
    gradients = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {"loss": output.loss, "logits": output.logits, **gradients}


def compared(model_type: str, model: Any, inputs: dict[str, Any], expected: dict[str, torch.Tensor]) -> Row:
    tw.patch(model)
    tw.report(reset=True)
    actual = results_of(model, inputs)
    ran = tw.report().ran
    fused = {part for part, words in PARTS.items() if any([word in name for word in words for name in ran])}
    if actual.keys() != expected.keys():
        return Row(model_type, fused, f"only one has gradients for {sorted(actual.keys() ^ expected.keys())}")
    floor = 1e-4 * max(x.norm() for x in list(expected.values())[2:])  # a gradient that should be zero is only noise
    wrong = [name for name, x in expected.items() if not (actual[name] - x).norm() <= _TOLERANCE * (x.norm() + floor)]
    return Row(model_type, fused, f"{wrong[0]} differs" if wrong else None)


def row_of(model_type: str) -> Row | str:
    """Or why the stock model does not build tiny and train."""
    try:
        stock = tiny_model(transformers.AutoModelForCausalLM, tiny_config(model_type)).to(DEVICE)
        expected = results_of(copy.deepcopy(stock), inputs := text_inputs(stock))
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:120]}"
    if not all([x.isfinite().all() for x in expected.values()]):
        return "its results are not finite"
    try:
        return compared(model_type, stock, inputs, expected)
    except Exception as error:
        return Row(model_type, set(), f"{type(error).__name__}: {error}")


def page(rows: Sequence[Row], unbuilt: Sequence[str]) -> str:
    shares = [f"{sum(part in row.fused for row in rows) / len(rows):.0%}" for part in PARTS]
    marks = [[row.model_type, *["yes" * (part in row.fused) for part in PARTS]] for row in rows]
    table = [["Type", *PARTS], ["---"] * (1 + len(PARTS)), [f"**Of {len(rows)}**", *shares], *marks]
    where = torch.cuda.get_device_name() if DEVICE == "cuda" else "Triton's interpreter"
    return "\n".join(
        [
            "# Model types\n",
            "The kernels that run in a training step of each causal-LM type, after [`tw.patch`](patching.md).",
            "A blank means that the model has no such part, or runs its own code for it.\n",
            f"`scripts/model_table.py` made this page with transformers {transformers.__version__}, on {where}.",
            "Each model is tiny, in float32 and without dropout. Its loss, logits and gradients matched stock's.\n",
            *[f"| {' | '.join(cells)} |" for cells in table],
            f"\nThe script could not build and train a tiny stock model of these types: {', '.join(unbuilt)}.\n",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*")
    chosen = parser.parse_args().types
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    found = {}
    for model_type in chosen or MODEL_TYPES:
        row = found[model_type] = row_of(model_type)
        text = (
            f"not built, {row}"
            if isinstance(row, str)
            else f"{', '.join(sorted(row.fused))}; {row.difference or 'equal'}"
        )
        print(f"{model_type}: {text}", flush=True)
    rows = [row for row in found.values() if isinstance(row, Row)]
    if any([row.difference for row in rows]):
        sys.exit(1)
    if not chosen:
        _PAGE.write_text(page(rows, [name for name, row in found.items() if isinstance(row, str)]))


if __name__ == "__main__":
    main()
