"""What a model could do before `tilewright.patch`, it can do after."""

import copy
import functools
import inspect
import pickle

import pytest
import torch
from support import DEVICE, ON_GPU, ours, torchscript
from support.families import (
    assert_close,
    assert_no_worse,
    generated_logits,
    layers_that_ran,
    loss_and_gradients,
    padded_batch,
    stock_model,
    twins,
)
from support.moe_models import tokens
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewright as tw
from tilewright.bench.models.decoding import captured_step

transformers = pytest.importorskip("transformers")
LAYER = "model.layers.0"


@torch.no_grad()
def logits(model, **inputs):
    return model(tokens(), **inputs).logits


def test_undo_leaves_nothing_behind_even_after_two_patches():
    model = stock_model("mixtral")
    before, expected = [set(vars(module)) for module in model.modules()], logits(model)
    first, second = tw.patch(model), tw.patch(model)
    assert first.changed == second.changed
    second.undo()
    first.undo()
    assert [set(vars(module)) for module in model.modules()] == before
    assert torch.equal(logits(model), expected) and not layers_that_ran()


def test_patch_and_undo_reach_a_forward_that_was_wrapped_since():
    model = stock_model()
    tw.patch(model)
    model.forward = wrapper = torch.autocast(DEVICE, enabled=False)(model.forward)  # as Trainer does
    result = tw.patch(model)
    assert "" in result.changed and model.forward is wrapper
    result.undo()
    assert model(tokens(), labels=tokens()).logits.shape == (1, 5, 64) and not layers_that_ran()


def test_a_model_that_shares_the_config_is_untouched():
    model = stock_model("mixtral")
    other, settings = type(model)(model.config).to(DEVICE), copy.deepcopy(vars(model.config))
    tw.patch(model)
    logits(other)
    assert vars(model.config) == settings and not layers_that_ran()


def test_saving(tmp_path):
    model, stock = twins()
    assert list(model.state_dict()) == list(stock.state_dict())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    for name, each in (("ours", model), ("stock", stock)):
        each.save_pretrained(tmp_path / name)
    for path in (tmp_path / "stock").iterdir():
        assert path.read_bytes() == (tmp_path / "ours" / path.name).read_bytes()


def test_a_deep_copy_is_patched_and_a_pickle_is_stock():
    model, stock = twins()
    copied, pickled = copy.deepcopy(model), pickle.dumps(model)
    for parameter in model.parameters():
        parameter.detach().zero_()
    loaded = pickle.loads(pickled)
    assert torch.equal(logits(loaded), logits(stock)) and not layers_that_ran()
    assert b"tilewright." not in pickled
    assert_close(logits(copied), logits(stock))
    assert layers_that_ran()
    assert tw.patch(loaded).changed == tw.patch(copied).changed


def test_a_replica_for_data_parallel_does_not_call_the_original():
    norm = twins()[0].model.norm
    replica = norm._replicate_for_data_parallel()
    assert replica.forward.__self__ is replica


@pytest.mark.parametrize("names", [["", "self_attn", "mlp", "post_attention_layernorm", "input_layernorm"], None])
def test_hooks_added_later_see_and_change_what_they_would(names):
    def run(model):
        seen, layer = {}, model.get_submodule(LAYER)

        def halve(name, module, args, output):
            seen[name] = output[0] if isinstance(output, tuple) else output
            return (seen[name] / 2, *output[1:]) if isinstance(output, tuple) else output / 2

        for name, module in layer.named_modules():
            if name in names if names else "_proj" in name or "act_fn" in name:
                module.register_forward_hook(functools.partial(halve, name))
        return logits(model), seen

    model, stock = twins()
    with ours(include="mm"):
        actual = run(model)
    assert "attention" in layers_that_ran()
    assert_close(actual, run(stock))


def test_hooks_that_work_in_place_or_on_gradients():
    def run(model):
        layer = model.get_submodule(LAYER)
        layer.mlp.register_forward_hook(lambda module, args, output: output.mul_(2))
        layer.self_attn.k_norm.register_forward_pre_hook(lambda module, args: args[0].add_(1))
        steered = loss_and_gradients(model)
        layer.mlp.act_fn.register_full_backward_hook(lambda module, for_inputs, for_outputs: (for_inputs[0] / 2,))
        return steered, loss_and_gradients(model)

    model, stock = twins("qwen3", attention_bias=True)
    for each in (model, stock):
        each.get_submodule(f"{LAYER}.mlp.down_proj").bias = torch.nn.Parameter(torch.ones(32, device=DEVICE))
    assert_close(run(model), run(stock))
    assert {"attention", "glu"} <= layers_that_ran()


@torch.no_grad()
def test_transformers_records_its_outputs():
    model, stock = twins("gpt_oss")
    for wanted, fused in (("hidden_states", True), ("attentions", False), ("router_logits", True)):
        assert_close(*(m(tokens(), **{f"output_{wanted}": True})[wanted] for m in (model, stock)))
        assert ("attention" in layers_that_ran()) == fused


def test_a_hook_on_eager_attention_gets_the_weights():
    model, seen = twins("gpt_oss")[0], []
    model.get_submodule(f"{LAYER}.self_attn").register_forward_hook(lambda module, args, out: seen.append(out[1]))
    logits(model)
    assert seen[0].shape == (1, 2, 5, 5)


@pytest.mark.parametrize(
    ("changes", "inputs"),
    [
        ({"attention_dropout": 0.5, "attn_implementation": "eager"}, {}),
        ({}, {"position_bias": torch.ones(1, 1, 5, 5, device=DEVICE).tril()}),
    ],
)
def test_attention_that_we_cannot_serve_is_stock(changes, inputs):
    results = []
    for model in twins(**changes):
        torch.manual_seed(1)
        results.append(logits(model, **inputs))
    assert_close(*results)
    assert "attention" not in layers_that_ran()


def test_dropout_beside_a_bias_is_stocks_even_without_gradients():
    """A reentrant checkpoint runs it without, and then with."""
    bias, results = torch.randn(1, 1, 5, 5, device=DEVICE), []
    for model in twins(attention_dropout=0.5):
        torch.manual_seed(1)
        with torch.no_grad():
            results.append(logits(model, attention_mask=bias))
    assert_close(*results)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_attention_dropout_runs_in_our_kernel_at_the_models_rate(family):
    """Only at a rate of 1 is our mask the same as stock's."""
    rates = {"attention_dropout": 1.0, "attn_pdrop": 1.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
    model, stock = twins(family, **rates)
    with sdpa_kernel(SDPBackend.MATH):  # PyTorch's fused kernel divides by zero at this rate
        expected = logits(stock)
    assert_close(logits(model), expected)
    assert "attention" in layers_that_ran()
    assert_close(logits(model.eval()), logits(stock.eval()))


@pytest.mark.parametrize("place", ["transformers", "torch"])
def test_an_attention_function_that_someone_swapped_in_is_called(place, monkeypatch):
    model, stock = twins()
    if place == "torch":
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda q, *args, **kwargs: q)
    else:
        functions = transformers.AttentionInterface._global_mapping
        monkeypatch.setitem(functions, "sdpa", lambda module, q, *args, **kwargs: (q.transpose(1, 2), None))
    assert_close(logits(model), logits(stock))
    assert "attention" not in layers_that_ran()


def test_float64_and_function_transforms_are_stock():
    model, stock = twins()
    x = torch.randn(3, 32, device=DEVICE)
    assert torch.equal(*(torch.func.grad(lambda x, m=m: m.model.norm(x).sum())(x) for m in (model, stock)))
    assert torch.equal(logits(model.double()), logits(stock.double())) and not layers_that_ran()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_trace_is_stock():
    mlp, x = twins()[0].get_submodule(f"{LAYER}.mlp"), torch.randn(3, 32, device=DEVICE)
    traced = torchscript.trace(mlp, x, check_trace=False)
    assert not layers_that_ran()
    assert_close(traced(x), mlp(x))


def test_a_loss_of_the_users_own_gets_the_logits():
    model = twins()[0]
    model.loss_function = lambda logits, **unused: logits.shape[-1] + 0 * logits.sum()
    assert model(tokens(), labels=tokens()).loss == 64


@pytest.mark.parametrize("patched_first", [True, False])
def test_adapters(patched_first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        targets = ["q_proj", "o_proj", "up_proj", "down_proj", "lm_head"]
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))

    stock = stock_model(tie_word_embeddings=False)
    model = copy.deepcopy(stock)
    if patched_first:
        tw.patch(model)
    model, stock = adapted(model), adapted(stock)
    if not patched_first:
        tw.patch(model)
    assert_close(loss_and_gradients(model), loss_and_gradients(stock))
    with ours(include="mm"):
        actual = logits(model)
    assert "attention" in layers_that_ran()
    assert_close(actual, logits(stock))


@pytest.mark.parametrize("patched_first", [True, False])
def test_weights_that_accelerate_offloads(patched_first):
    accelerate = pytest.importorskip("accelerate")
    model = stock_model(tie_word_embeddings=False)
    expected = logits(model)
    if patched_first:
        tw.patch(model)
    accelerate.cpu_offload(model, execution_device=torch.device(DEVICE))
    result = tw.patch(model)
    with ours(include="mm"):
        assert_close(logits(model), expected)
    assert {"attention", "rms_norm", "glu"} <= layers_that_ran()
    result.undo()
    assert_close(logits(model), expected)
    assert not layers_that_ran()


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_distributed_wrappers(wrapper, tmp_path, slow):
    from torch.distributed.fsdp import fully_shard

    model, stock = twins(tie_word_embeddings=False)
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("nccl" if ON_GPU else "gloo", store=store, rank=0, world_size=1)
    try:
        if wrapper == "ddp":
            actual = loss_and_gradients(torch.nn.parallel.DistributedDataParallel(model))
        else:
            for module in (model.get_submodule(f"{LAYER}.mlp"), model.get_submodule(LAYER), model):
                fully_shard(module)
            actual = {name: x if name == "loss" else x.full_tensor() for name, x in loss_and_gradients(model).items()}
    finally:
        torch.distributed.destroy_process_group()
    assert_close(list(actual.values()), list(loss_and_gradients(stock).values()))
    assert {"attention", "glu", "cross_entropy"} <= layers_that_ran()


def test_trainer_trains_and_evaluates(tmp_path):
    pytest.importorskip("accelerate")
    rows = [{"input_ids": ids, "labels": ids} for ids in padded_batch()["input_ids"].cpu() + 1]

    def run(model):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=1, per_device_train_batch_size=1, gradient_accumulation_steps=2, optim="sgd",
            learning_rate=0.1, save_strategy="no", report_to=[], disable_tqdm=True, dataloader_pin_memory=False,
        )  # fmt: skip
        trainer = transformers.Trainer(
            model, arguments, train_dataset=rows, compute_metrics=lambda result: {"top": result.predictions.max()}
        )
        loss, metrics = trainer.train().training_loss, trainer.evaluate(rows)
        return loss, metrics["eval_loss"], metrics["eval_top"]

    model, stock = twins()
    assert run(model) == pytest.approx(run(stock), rel=1e-3)
    assert "cross_entropy" in layers_that_ran()


@pytest.mark.oldest_transformers
def test_a_training_step_compiles_as_one_graph():
    model, stock = twins()
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="inductor" if ON_GPU else "eager")
    assert_close(loss_and_gradients(model), loss_and_gradients(stock))
    assert {"rms_norm", "rope", "attention", "cross_entropy"} <= layers_that_ran()


@pytest.mark.parametrize("patched_first", [True, False])
def test_patched_and_stock_do_not_share_a_compiled_graph(patched_first, slow):
    model, stock = twins()
    torch.compiler.reset()
    for each in (model, stock) if patched_first else (stock, model):
        logits(torch.compile(each, fullgraph=True, backend="eager"))
        assert bool(layers_that_ran()) == (each is model)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_generate_compiles_with_a_static_cache(family, slow):
    model, stock = twins(family)
    config = transformers.CompileConfig(fullgraph=True, **{} if ON_GPU else {"backend": "aot_eager", "mode": None})
    config._compile_all_devices = True
    torch.compiler.reset()
    actual = generated_logits(model, 4, **padded_batch(), cache_implementation="static", compile_config=config)
    assert hasattr(model, "_compiled_call") and "attention" in layers_that_ran()
    assert_close(actual, generated_logits(stock, 4, **padded_batch()))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@torch.no_grad()
def test_a_decode_step_replays_from_a_cuda_graph(family):
    model, stock = (each.eval() for each in twins(family))
    with ours():
        step, token = captured_step(model, tokens()[:, :3], room=2)
        for place in (3, 4):
            token.copy_(tokens()[:, place : place + 1])
            actual = step().clone()
    assert {"project", "attention"} <= layers_that_ran()
    assert_close(actual, logits(stock)[:, -1:])


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@torch.no_grad()
def test_a_decode_step_with_a_static_cache_reads_nothing_back(family):
    model = twins(family)[0].eval()
    cache = transformers.StaticCache(config=model.config, max_cache_len=8)
    model(tokens()[:, :1], past_key_values=cache)
    with ours(include="mm"), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(tokens()[:, 1:2], past_key_values=cache)
    called = {event.name for event in profile.events()}
    assert "tilewright::project" in called and not called & {"aten::_local_scalar_dense", "aten::nonzero"}


@pytest.mark.gpu
def test_a_long_training_step_in_bf16():
    """Long enough for PyTorch's own attention to be asked."""
    model, stock = (each.bfloat16() for each in twins(head_dim=64, initializer_range=0.05))
    inputs = {"input_ids": torch.randint(1, 64, (2, 1024), device=DEVICE), "use_cache": False}
    with ours(mode="fast"):
        actual = loss_and_gradients(model, **inputs)
    assert_no_worse(actual, loss_and_gradients(stock, **inputs), loss_and_gradients(stock.float(), **inputs))
