"""Wrote `frozen/` from a checkout of release 0.1.0 (commit 9a88704), with Triton 3.6 and no GPU:

PYTHONPATH=CHECKOUT/src:CHECKOUT/tests:tests python -m released.freeze CHECKOUT

It uses that release's private names. What it wrote stands for files that users hold, so it is never written again.
"""

import json
import os
import re
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import torch
from support import Calling
from support.commands import succeeds
from support.families import stock_model
from support.moe_models import save_packed_gpt_oss, tokens

import tilewright as tw
from released import FROZEN, calls, surface
from tilewright.bench import output, runner
from tilewright.runtime.recording import RECORDERS, Recorder


def copy_examples(checkout):
    """Of a page, only the fenced blocks and the commands in its prose are kept."""
    shutil.copytree(checkout / "examples", FROZEN / "examples", ignore=shutil.ignore_patterns("__pycache__"))
    for sample in checkout.glob("tests/*/samples/*"):
        shutil.copy(sample, FROZEN)
    pattern = r"```\w+\n.*?```|`(?:tilewright |python scripts/|compute-sanitizer )[^`]+`"
    (FROZEN / "docs").mkdir()
    for page in [checkout / "README.md", *checkout.glob("docs/*.md")]:
        if found := re.findall(pattern, page.read_text(), re.DOTALL):
            (FROZEN / "docs" / page.name).write_text("\n\n".join(found) + "\n")


def write_surface():
    document = {
        "signatures": surface.signatures(),
        "commands": surface.commands(),
        "variables": ["TILEWRIGHT_BUNDLE", "TILEWRIGHT_CACHE_DIR", "TILEWRIGHT_ENABLE", "TILEWRIGHT_TARGET"],
        "schemas": {name: str(schema) for name, schema in sorted(surface.schemas().items())},
        "targets": sorted([*tw.targets.NAMED, *tw.targets.VENDORS]),
        "ops": " ".join(tw.ops()),
    }
    (FROZEN / "surface.json").write_text(json.dumps(document, indent=1) + "\n")


def write_programs_and_workload():
    RECORDERS.append(recorder := Recorder(FROZEN / "own-operators-v1.json"))
    (FROZEN / "programs").mkdir()
    results = {}
    for name, (function, tensors) in calls.calls().items():
        program = torch.export.export(Calling(function), tuple(tensors))
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)
        torch.export.save(program, FROZEN / "programs" / f"{name}.pt2")
        results[name] = calls.results_and_gradients(program.module(), tensors)
    torch.save(results, FROZEN / "programs" / "results.pt")
    for family in ("llama", "mixtral"):
        tw.patch(model := stock_model(family))
        model(tokens(), labels=tokens()).loss.backward()
        with torch.no_grad(), tw.enabled("all", include="mm", device="cpu"):
            model(tokens())
    RECORDERS.pop()
    recorder.close()


def write_pickles():
    with tw.verify(device="cpu") as verification:
        torch.ones(3).neg()
    tw.report(reset=True)
    with tw.enabled(device="cpu", include="neg"):
        torch.ones(3).neg()
    report = tw.report()
    try:
        tw.gemm.constraints(block=16)
    except TypeError as error:
        unknown_pin = error
    weight = torch.tensor([0.5, -1.0, 2.0, 4.0]).repeat(2, 2, 8)
    plain = {"mxfp4": tw.moe.MXFP4.quantize(weight), "fp8": tw.moe.BlockFP8.quantize(weight)}
    torch.save(plain | {"config": tw.gemm.GemmConfig(block_m=16, block_n=32, block_k=16)}, FROZEN / "weights.pt")
    objects = {
        "names": {name: x for name, x in surface.public_objects().items() if callable(x) and "testing" not in name},
        "routing": tw.moe.sort(torch.tensor([[0, 2], [1, 0], [2, 1]]), 3),
        "targets": [tw.target("h100"), tw.target("gfx942"), tw.target(FROZEN / "profile-v1.toml")],
        "report": report,
        "verification": verification,
        "error": unknown_pin,
        "kernel": tw.compile(calls.bundled, target="sm90")[0],
        "formula": calls.released_product,
    }
    objects["kernel"].stages.clear()
    torch.save(objects, FROZEN / "objects.pt")

    changes = tw.patch(model := stock_model())
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        packed = tw.moe.load_gpt_oss(save_packed_gpt_oss(Path("gpt-oss")))
    no_logits = model(tokens(), labels=tokens()).logits
    models = {"patched": model.eval(), "changes": changes, "no_logits": no_logits, "gpt_oss": packed}
    with torch.no_grad():
        models["logits"] = {name: models[name](tokens()).logits for name in ("patched", "gpt_oss")}
    torch.save(models, FROZEN / "models.pt")


def write_bundle_and_benchmarks():
    Path("model.py").write_text("from released.calls import bundled")
    succeeds("compile", "model.py:bundled", "--target", "h100", "--bundle", FROZEN / "bundle-v1", "--jobs", 1)
    row = runner.Row("group", "name", 4.0, 2.0, True, 0.5, 64, 32, {"compile": 3.0}, {"error": (0.5, 0.25)})
    ceilings = {"bytes_per_second": 1.0, "flops_per_second": 2.0}
    setting = {"card": "a card", "mode": "fast", "versions": {"tilewright": "0.1.0"}, "ceilings": ceilings}
    output.write_json(FROZEN / "benchmarks-v1.json", setting, [row])


if __name__ == "__main__":
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # keeps this machine's paths out of the binaries
    torch.manual_seed(0)
    copy_examples(Path(sys.argv[1]))
    write_surface()
    write_programs_and_workload()
    write_pickles()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        write_bundle_and_benchmarks()
