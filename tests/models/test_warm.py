"""`tw.warm` finds every binary that a model needs, at any batch size and length."""

import json
import pickle
from functools import partial, wraps
from random import Random

import pytest
import torch
from support import ON_GPU
from support.commands import fails, succeeds
from support.compiling import compiling_for_sm90
from torch import nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, PreTrainedConfig

import tilewright as tw
from tilewright.aot import ahead, dry_run, server
from tilewright.aot.resizing import Axis
from tilewright.cli.warm import warm_source
from tilewright.compiler.binaries import Binary
from tilewright.core import Policy
from tilewright.models import prefetch_tasks, rehearsal
from tilewright.models.patch.prefetch import blueprint_of
from tilewright.models.prepared import prepared_marker
from tilewright.runtime import readiness, workers
from tilewright.runtime.device import DEVICES, Device, tuned_winners
from tilewright.runtime.recording import RECORDERS, Recorder
from tilewright.targets import SM90

SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 1, "vocab_size": 4096, "head_dim": 64}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048}


def patched(family, **options):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | options), dtype=torch.bfloat16)
    assert tw.patch(model).changed
    return model


@pytest.fixture
def built(monkeypatch, tmp_path):
    """The keys of the binaries that are asked for. None is compiled."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    keys = set()
    monkeypatch.setattr(Binary, "build", lambda binary, is_warming: keys.add(binary.key))
    return keys


def assert_covered(model, built, training, sizes):
    for index, (batch, length) in enumerate(sizes):
        run = rehearsal.Run(Axis(batch, []), Axis(length, []), padded=index % 2 == 0, training=training)
        calls = rehearsal.trace(rehearsal.meta_twin(model), run, SM90, Policy())
        assert any(call.op == "tilewright::attention" for call in calls)
        for call in calls:
            for variant in ahead._variants(dry_run.plan(call, SM90).plan, SM90):
                assert ahead._binary(variant, SM90).key in built, (batch, length, call)


def drawn_sizes(count, max_batch):
    random = Random(0)
    return [(int(max_batch ** random.random()), int(2 * 1000 ** random.random())) for _ in range(count)]


@pytest.mark.parametrize(
    ("family", "options", "training"),
    [
        ("qwen2", {}, False),
        ("llama", {}, True),
        ("mistral", {"sliding_window": 512}, False),
        ("qwen3", {"head_dim": 128, "num_attention_heads": 32}, True),
    ],
)
def test_no_batch_size_or_length_needs_another_binary(built, family, options, training, slow):
    """The test of the workers covers fewer sizes in the default run."""
    model = patched(family, **options)
    tw.warm(model, inference=not training, training=training, target="sm90")
    assert_covered(model, built, training, drawn_sizes(24, 200))


@pytest.mark.parametrize("options", [{"output_logits": True}, {"output_scores": True, "do_sample": True}])
def test_the_sampler_is_warmed_for_what_generate_may_return(options):
    model, run = patched("llama"), rehearsal.Run(Axis(3, []), Axis(9, []), padded=True, training=False)
    usual = [
        call for padded in (False, True) for call in rehearsal.trace(model, run._replace(padded=padded), SM90, Policy())
    ]
    wanted = rehearsal.trace(model, run, SM90, Policy(), generate=options)
    dtypes = [{call.args[0].dtype for call in calls if call.op == "tilewright::sample"} for calls in (wanted, usual)]
    assert dtypes[0] < dtypes[1]


def test_the_workers_find_a_patched_models_binaries_from_its_config(built, tmp_path, slow):
    model, backlog = patched("llama"), server.Backlog(workers.Progress())
    blueprint, recipient = blueprint_of(model, fuse_loss=True), workers.Recipient(SM90, tuned_winners(SM90, "sm90"))
    backlog.add(prefetch_tasks.start(blueprint, False, recipient, tmp_path / "done"))
    for task in iter(backlog.take, None):
        assert not (tmp_path / "done").exists()
        outcome = server.run(task)
        assert isinstance(outcome, list), outcome
        backlog.finish(task, outcome)
    assert (tmp_path / "done").exists()
    for training in (False, True):
        assert_covered(model, built, training, drawn_sizes(4, 64))


@pytest.fixture
def gpu(monkeypatch, built):
    """PyTorch seems to have an H100. Returns the tasks that are sent to the workers, which never start."""
    sent = []
    for name, answer in [("device_count", 1), ("is_available", True), ("current_device_index", 0)]:
        monkeypatch.setattr(torch.accelerator, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setitem(DEVICES, ("cuda", 0), Device(SM90))
    monkeypatch.setattr(workers, "submit", sent.append)
    monkeypatch.setattr(readiness, "_models", [])
    return sent


def test_patch_starts_the_workers_once_its_model_is_on_a_gpu_unless_it_is_prepared(gpu, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_COMPILE_WORKERS", "1")
    model = patched("llama")
    assert not gpu
    monkeypatch.setattr(type(model), "device", torch.device("cuda", 0))
    readiness._start_models()
    (task,) = pickle.loads(pickle.dumps(gpu))
    *rehearsals, last = server.run(task)
    assert rehearsals and server.run(last) == []
    gpu.clear()
    tw.patch(model)
    assert not gpu and not readiness._models


def test_the_sampler_is_compiled_before_the_model_is_followed(gpu, built, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_COMPILE_WORKERS", "1")
    model, backlog = patched("llama").eval(), server.Backlog(workers.Progress())
    run = rehearsal.Run(Axis(3, []), Axis(9, []), padded=True, training=False)
    (call, *_) = [x for x in rehearsal.trace(model, run, SM90, Policy()) if x.op == "tilewright::sample"]
    monkeypatch.setattr(type(model), "device", torch.device("cuda", 0))
    readiness._start_models()
    backlog.add(gpu[:1])
    for task in iter(backlog.take, None):
        backlog.finish(task, server.run(task))
    assert built == {ahead._binary(x, SM90).key for x in ahead._variants(dry_run.plan(call, SM90).plan, SM90)}


def test_a_model_with_no_vocabulary_is_followed_without_a_sampler(gpu, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_COMPILE_WORKERS", "1")
    model = patched("llama").eval()
    monkeypatch.setattr(type(model.config), "get_text_config", lambda *args, **kwargs: PreTrainedConfig())
    monkeypatch.setattr(type(model), "device", torch.device("cuda", 0))
    readiness._start_models()
    assert len(gpu) == 1 and not readiness._models


def test_a_model_that_cannot_be_followed_warns_once_and_stops_no_other(gpu):
    with pytest.warns(RuntimeWarning, match="not ahead: ZeroDivisionError"):
        readiness.expect_model(lambda: 1 / 0)
    assert not readiness._models


def test_the_default_target_is_the_machines_gpu(gpu, built):
    tw.warm(nn.ReLU(), inputs=torch.empty)
    assert built


def test_any_module_is_warmed_for_real_and_left_as_it_was(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TILEWRIGHT_COMPILE_WORKERS", "1")
    model, hooked, state = nn.Sequential(nn.ReLU(), nn.Dropout(0)), [], torch.get_rng_state()
    model.register_forward_hook(lambda *args: hooked.append(args))
    try:
        tw.warm(model, inputs=lambda batch, length: torch.empty(batch, length, 8), target="h100")
    finally:
        workers.stop()
    assert model.training and not hooked and torch.equal(state, torch.get_rng_state())
    monkeypatch.setenv("TILEWRIGHT_COMPILE_WORKERS", "0")
    with compiling_for_sm90(), tw.enabled(device="cpu", include="relu"):
        for batch, length in drawn_sizes(8, 1000):
            model(torch.empty(batch, length, 8))
    assert (tw.report().ran, tw.report().compiles) == ({"relu": 8}, 0)


def test_the_command_warms_a_workload_at_other_sizes_too(built, tmp_path):
    RECORDERS.append(Recorder(tmp_path / "calls.json"))
    with compiling_for_sm90(), tw.enabled(device="cpu", include="neg"):
        torch.empty(100, 1024).neg()
    RECORDERS.pop().close()
    assert len(json.loads((tmp_path / "calls.json").read_text())["calls"]) == 1
    assert "2 more kernels are ready" in succeeds("warm", tmp_path / "calls.json", "--target", "sm90")
    assert len(built) == 2


def test_the_command_warms_a_checkpoint_from_its_config(built, tmp_path, slow):
    model = patched("llama", architectures=["LlamaForCausalLM"])
    model.config.save_pretrained(tmp_path / "model")
    succeeds("warm", tmp_path / "model", "--target", "sm90", "--training", "--no-inference")
    assert_covered(model, built, True, [(3, 100)])
    assert prepared_marker(model, Policy(), SM90).exists()  # so `patch` will start no workers
    assert not prepared_marker(patched("llama", vocab_size=512), Policy(), SM90).exists()


@pytest.mark.skipif(ON_GPU, reason="the GPU is the default target")
def test_the_command_needs_a_target_without_a_gpu():
    assert "--target h100" in fails("warm", "calls.json")


def traced(model, training=False, inputs=None, run=0):
    twin = rehearsal.meta_twin(model)
    return rehearsal.trace(twin, list(rehearsal.runs_of(twin, training, 64, 4096))[run], SM90, Policy(), inputs)


def test_a_dry_run_touches_nothing_of_the_real_model():
    model, hooked = nn.Sequential(nn.ReLU()), []
    model.kept = [model(torch.ones(3, requires_grad=True))]
    model[0].register_forward_hook(lambda *args: hooked.append(args))
    model.register_forward_hook({}.get)  # a built-in method has no module
    assert rehearsal.meta_twin(model).kept[0].is_meta
    forward = model.forward
    model.forward = wraps(forward)(lambda x: forward(x))  # as `torch.compile(model.forward)` does
    assert traced(model, inputs=torch.empty) and not hooked
    model.forward = lambda x: forward(x)
    with pytest.raises(TypeError, match="forward was replaced"):
        rehearsal.meta_twin(model)


def test_a_submodule_that_is_also_a_hook_is_copied_and_keeps_its_own_hooks():
    model = nn.Sequential(nn.ReLU(), nn.Tanh())
    model[0].register_forward_hook(model[1])
    model[1].register_forward_hook(print)
    assert rehearsal.meta_twin(model)[1] is not model[1]
    assert list(model[1]._forward_hooks.values()) == [print]


def test_sizes_that_no_prime_can_stand_for_are_each_traced():
    runs = rehearsal.runs_of(nn.ReLU(), False, 64, 8)
    covered = {(batch, length) for run in runs for batch in run.batch.values for length in run.length.values}
    assert covered >= {(batch, length) for batch in range(1, 32) for length in range(1, 9)}


@torch.inference_mode()
def test_training_is_followed_inside_inference_mode():
    calls = traced(nn.Sequential(nn.Linear(8, 8), nn.GELU()), True, lambda *sizes: torch.empty(*sizes, 8))
    assert "gelu_backward" in [call.op for call in calls]


def test_the_command_names_a_checkpoint_that_takes_no_tokens(tmp_path):
    AutoConfig.for_model("vit", architectures=["ViTModel"]).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="takes pixel_values"):
        warm_source(str(tmp_path), True, False, "sm90", "fast", False, None, True)


def test_random_inputs_leave_the_generator_as_it_was():
    model, state = nn.Embedding(5, 8), torch.get_rng_state()
    traced(model, inputs=lambda batch, length: torch.randint(5, (batch, length)))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("family", "auto", "options"),
    [
        ("mixtral", AutoModelForCausalLM, {}),
        ("roberta", AutoModel, {"max_position_embeddings": 514}),
        ("t5", AutoModelForSeq2SeqLM, {"num_decoder_layers": 1, "decoder_start_token_id": 0}),
    ],
)
def test_the_longest_training_step_of_other_models_is_followed(family, auto, options):
    with torch.device("meta"):
        model = auto.from_config(AutoConfig.for_model(family, **SIZES | options), dtype=torch.bfloat16)
    assert traced(model, training=True, run=-1)


def test_a_parallel_wrapper_is_warmed_as_its_module(built):
    wrapper = nn.DataParallel(nn.Identity())
    wrapper.forward = None
    tw.warm(wrapper, inputs=torch.empty, target="sm90")


class ReadsValues(nn.Module):
    def forward(self, x):
        return x[x > 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (partial(tw.warm, 3), "a torch.nn.Module or the path of a workload, not a int"),
        (partial(tw.warm, nn.ReLU()), "cannot tell what a ReLU takes. Pass `inputs`"),
        (partial(tw.warm, nn.ReLU(), inputs=torch.ones(3)), "inputs must be a function"),
        (partial(tw.warm, "no/such/file.json"), "No such file"),
        (partial(tw.warm, __file__), "is not a workload"),
        (partial(tw.warm, nn.ReLU(), inference=False), "inference and training are both off"),
        (partial(tw.warm, nn.ReLU(), inputs=torch.empty, target="sm9"), "sm9"),
        (partial(tw.warm, ReadsValues(), inputs=torch.empty, target="sm90"), "cannot follow this model"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError, OSError), match=message):
        call()
