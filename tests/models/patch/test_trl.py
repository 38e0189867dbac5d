"""TRL's trainers take the same steps on a patched model as on a stock one."""

import copy
import inspect
from contextlib import nullcontext

import pytest
import torch
from support import DEVICE, ON_GPU, ours
from support.families import assert_close, layers_that_ran, stock_model, twins

import tilewright as tw
from tilewright.models.generation import graphs

trl, peft, datasets = pytest.importorskip("trl", "1.16"), *map(pytest.importorskip, ("peft", "datasets"))
ROWS = [{"prompt": "1 + 2 =", "completion": " 3"}, {"prompt": "10 + 20 + 4 =", "completion": " 30 + 4"}]


def trained(cls, config, model, folder, rows, *args, peft_config=None, **options):
    """The trained weights, and the metrics of each step."""
    from support.words import number_tokenizer

    usual = {"max_steps": 2, "per_device_train_batch_size": 2, "optim": "sgd", "learning_rate": 0.1, "bf16": False}
    quiet = {"logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": not ON_GPU}
    torch.manual_seed(1)
    given = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": number_tokenizer()}
    trainer = cls(model, *args, config(folder, **usual | quiet | options), **given, peft_config=peft_config)
    trainer.train()
    logs = [{name: x for name, x in log.items() if "time" not in name} for log in trainer.state.log_history[:-1]]
    return dict(trainer.model.named_parameters()), logs


def assert_ours_ran(calls):
    assert tw.report().modules["log_probs"][1:3] == (calls, 0) and "summarize_logits" in layers_that_ran()


def test_sft_with_lora_on_packed_rows(tmp_path):
    def train(model):
        adapters = peft.LoraConfig(r=2, lora_dropout=0.25, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        options = {"padding_free": True, "max_length": None, "peft_config": adapters}
        return trained(trl.SFTTrainer, trl.SFTConfig, model, tmp_path, ROWS, **options)

    assert_close(*map(train, twins()))
    assert not any(calls.stock for calls in tw.report().modules.values()) and tw.report().modules["model"].fused
    assert "tilewright::lora_gradients" in tw.report().ran
    assert_ours_ran(2)


def test_dpo_with_capped_logits(tmp_path):
    rows = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": " 7 8"} for row in ROWS]
    models = twins("gemma2", final_logit_softcapping=3.0, attn_implementation="eager")
    assert_close(*[trained(trl.DPOTrainer, trl.DPOConfig, x, tmp_path, rows, copy.deepcopy(x)) for x in models])
    assert_ours_ran(4)


@pytest.mark.parametrize("bf16", [False, pytest.param(True, marks=pytest.mark.oldest_transformers)])
@pytest.mark.share(1)
def test_grpo_replays_one_graph_while_the_weights_change(bf16, tmp_path, monkeypatch):
    def reward(completion_ids, **_):
        rollouts.append(completion_ids)
        return [float(sum(ids) % 5) for ids in completion_ids]

    def train(model, around):
        options = {"num_generations": 2, "max_completion_length": 3, "temperature": 0.8, "bf16": bf16, "max_steps": 3}
        with around:
            return trained(trl.GRPOTrainer, trl.GRPOConfig, model, tmp_path, ROWS, reward, **options)

    rollouts, steps, new_step = [], [], graphs._new_step
    monkeypatch.setattr(graphs, "_new_step", lambda *args: steps.append(args) or new_step(*args))
    found, expected = map(train, twins(), [ours(include=["mm"]), nullcontext()])
    assert tw.report().modules["generate"][1:] == (3, 0, {}) and len(steps) == 1
    assert_ours_ran(3)
    assert rollouts[0] == rollouts[3]
    if not bf16:
        assert_close(found, expected)


def test_an_unpatched_model_and_an_unknown_option_keep_trls_code():
    from trl.trainer.utils import add_fused_lm_head

    ids, models = torch.tensor([[5, 9, 33]], device=DEVICE), twins()
    for each in models:
        add_fused_lm_head(each)
    models[1](ids, labels=ids, fused_lm_head=True)
    assert "log_probs" not in tw.report().modules
    if "support_ids" not in inspect.getsource(add_fused_lm_head):
        pytest.skip("this release of TRL has no option that we do not know")
    support = {"labels": ids, "support_ids": torch.stack([ids, ids + 1], 2), "fused_lm_head": True}
    assert_close(*[each(ids, **support).log_probs for each in models])
    assert tw.report().modules["log_probs"].reasons == {"it was given `support_ids`": 1}


def test_a_users_forward_inside_the_trainers_wrappers_stops_replay():
    from trl.trainer.utils import add_fused_lm_head

    model = stock_model()
    tw.patch(model)
    model.forward = lambda *args, inner=model.forward, **kwargs: inner(*args, **kwargs)
    add_fused_lm_head(model)
    with ours(include=["mm"]):
        model.generate(torch.tensor([[5, 9]], device=DEVICE), max_new_tokens=2)
    assert "replaced" in str(tw.report().modules["generate"].reasons)
