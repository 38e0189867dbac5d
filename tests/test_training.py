"""Tiny transformers models, trained with and without the switch."""

import pytest
import torch
from support import DEVICE, ON_GPU, run_ours

transformers = pytest.importorskip("transformers")
STEPS = 20 if ON_GPU else 3  # an interpreted step takes seconds
SIZES = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2 if ON_GPU else 1, "num_attention_heads": 2}
MODELS = {
    "llama": (transformers.AutoModelForCausalLM, {"intermediate_size": 64, "num_key_value_heads": 1}),
    "gpt2": (transformers.AutoModelForCausalLM, {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}),
    "bert": (
        transformers.AutoModelForMaskedLM,
        {"intermediate_size": 64, "attention_probs_dropout_prob": 0.0, "hidden_dropout_prob": 0.0},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_follows_stocks(name, request):
    if name != "llama":
        request.getfixturevalue("slow")
    steps = 20 if request.config.getoption("--every-sample") else STEPS
    kind, options = MODELS[name]
    config = transformers.AutoConfig.for_model(name, **SIZES, **options, max_position_embeddings=16)
    tokens = torch.randint(96, (2, 16), device=DEVICE)

    def train(model):
        optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=True), []
        for _ in range(steps):
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    def new_model():
        torch.manual_seed(0)
        return kind.from_config(config).to(DEVICE).train()

    losses, report = run_ours(train, new_model())
    assert losses == pytest.approx(train(new_model()), rel=1e-3) and losses[-1] < losses[0]
    assert {"_log_softmax", "embedding_dense_backward", "_foreach_addcdiv_.ScalarList"} <= set(report.ran)
