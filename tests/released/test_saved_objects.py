"""Programs that release 0.1.0 exported, and objects that it pickled, load and work."""

import subprocess
import sys

import pytest
import torch
from support.moe_models import our_kernels_ran

import tilewright as tw
from released import FROZEN, calls, surface
from tilewright import matmul, moe, nn  # noqa: F401 (defines the operators of the exported programs)

PROGRAMS = sorted(path.stem for path in (FROZEN / "programs").glob("*.pt2"))
needs_the_writers_torch = pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 saved the programs")


def unpickled(name):
    return torch.load(FROZEN / name, weights_only=False)


@needs_the_writers_torch
@pytest.mark.parametrize("name", PROGRAMS)
def test_an_exported_program_gives_the_results_and_gradients_that_it_gave(name):
    program = torch.export.load(FROZEN / "programs" / f"{name}.pt2")
    found = calls.results_and_gradients(program.module(), program.example_inputs[0])
    torch.testing.assert_close(found, torch.load(FROZEN / "programs/results.pt")[name], atol=1e-4, rtol=1e-4)
    assert tw.report().ran


@needs_the_writers_torch
def test_a_fresh_process_needs_only_the_documented_imports():
    script = """
import pathlib, torch
torch.load("weights.pt", weights_only=False)
from tilewright import matmul, moe, nn
for path in pathlib.Path("programs").glob("*.pt2"):
    if path.stem not in ("pointwise", "kernel_op"):
        print(torch.export.load(path) and path.stem)
"""
    script = f"import os\nos.chdir({str(FROZEN)!r}){script}"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert set(result.stdout.split()) == set(PROGRAMS) - {"pointwise", "kernel_op"}, result.stderr


def test_public_functions_and_classes():
    objects = unpickled("objects.pt")
    assert objects["names"].items() <= surface.public_objects().items()
    assert objects["formula"] is calls.released_product


def test_a_leftover_folder_does_not_hide_a_moved_module(tmp_path):
    (tmp_path / "integrations/patching/__pycache__").mkdir(parents=True)
    script = f"import tilewright; tilewright.__path__.append({str(tmp_path)!r})\n"
    subprocess.run([sys.executable, "-c", script + "from tilewright.integrations.patching import patch"], check=True)


def test_packed_weights_and_a_config_load_as_weights_only():
    with torch.serialization.safe_globals([tw.moe.MXFP4, tw.moe.BlockFP8, tw.gemm.GemmConfig]):
        saved = torch.load(FROZEN / "weights.pt", weights_only=True)
    weight = torch.tensor([0.5, -1.0, 2.0, 4.0]).repeat(2, 2, 8)
    assert (type(saved["mxfp4"]), type(saved["fp8"])) == (tw.moe.MXFP4, tw.moe.BlockFP8)
    torch.testing.assert_close([saved[name].dequantize(torch.float32) for name in ("mxfp4", "fp8")], [weight] * 2)
    assert saved["config"] == tw.gemm.GemmConfig(block_m=16, block_n=32, block_k=16)


def test_a_routing():
    routing, ids = unpickled("objects.pt")["routing"], torch.tensor([[0, 2], [1, 0], [2, 1]])
    assert (routing.ends.tolist(), routing.slots.tolist()) == ([2, 4, 6], [0, 3, 2, 5, 1, 4])
    x, w = torch.randn(3, 16), torch.randn(3, 16, 8)
    found = tw.matmul(x, w, groups=routing, gather=True, scatter=True)
    torch.testing.assert_close(found, torch.einsum("tk,tskn->tn", x, w[ids]), atol=1e-4, rtol=1e-4)


def test_targets():
    public = "name vendor backend arch device_type dispatch_key cores warp_size shared_bytes max_grid max_warps"
    for old, name in zip(unpickled("objects.pt")["targets"], ["h100", "gfx942", FROZEN / "profile-v1.toml"]):
        new = tw.target(name)
        for attribute in [*public.split(), "missing_dtypes"]:
            assert getattr(old, attribute) == getattr(new, attribute)
        plans = [tw.gemm.plan(512, 512, 512, torch.float16, target=target) for target in (old, new)]
        assert plans[0] == plans[1]


def test_a_report_a_verification_a_kernel_and_an_error():
    objects = unpickled("objects.pt")
    assert type(objects["report"]) is type(tw.report()) and "1 calls ran" in repr(objects["report"])
    assert objects["verification"].agreed["neg"] == 1 and "agreed" in repr(objects["verification"])
    assert objects["kernel"].name in repr(objects["kernel"]) and objects["kernel"].binary.startswith(b"\x7fELF")
    assert isinstance(objects["error"], TypeError) and "no field 'block'" in str(objects["error"])


def test_a_patched_model_and_a_packed_gpt_oss():
    if pytest.importorskip("transformers").__version__.split(".")[:2] != ["5", "27"]:
        pytest.skip("transformers 5.27 pickled the models, and its own classes change between versions")
    saved, tokens = unpickled("models.pt"), torch.tensor([[5, 9, 33, 2, 60]])
    assert "changed 7 modules" in repr(saved["changes"]) and "no logits" in repr(saved["no_logits"])
    saved["changes"].undo()
    with torch.no_grad():
        for name, tolerance in [("patched", 1e-4), ("gpt_oss", 0.1)]:  # float32 and bfloat16
            torch.testing.assert_close(saved[name](tokens).logits, saved["logits"][name], atol=tolerance, rtol=0.01)
    assert our_kernels_ran()
