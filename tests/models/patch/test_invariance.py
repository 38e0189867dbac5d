"""With `patch` and `batch_invariant=True`, a prompt's logits have the same bits alone and in any batch."""

import pytest
import torch
from support import DEVICE, ON_GPU, ours
from support.families import FAMILIES, generated_logits, layers_that_ran, stock_model

import tilewright as tw

pytest.importorskip("transformers")
# On a GPU, large enough that the plans for one prompt and for a batch would differ.
SIZES = {"hidden_size": 1024, "intermediate_size": 2048, "head_dim": 64, "num_attention_heads": 8} if ON_GPU else {}
LENGTH, LONGER, BATCH = (150, 333, 5) if ON_GPU else (3, 6, 2)


@pytest.fixture(params=["llama", "mistral", "qwen3_moe", "gpt_oss"])
def model(request):
    if request.param != "llama":
        request.getfixturevalue("slow")
    window = {"sliding_window": LENGTH + 1} if "sliding_window" in FAMILIES[request.param] else {}
    model = stock_model(request.param, **SIZES, **window, initializer_range=0.05).bfloat16().eval()
    tw.patch(model)
    with ours(batch_invariant=True):
        yield model
    assert {"attention", "rms_norm", "rope"} <= layers_that_ran()


def prompt_and_batch(place):
    """The prompt lies at `place` in the batch's last row, and the rest of that row is padding."""
    prompt, ids = torch.randint(1, 64, (1, LENGTH)), torch.randint(1, 64, (BATCH, LONGER))
    ids[-1] = 0
    ids[-1, place] = prompt
    return prompt.to(DEVICE), {"input_ids": ids.to(DEVICE), "attention_mask": (ids != 0).long().to(DEVICE)}


def test_generate_with_left_padding(model):
    prompt, batch = prompt_and_batch(slice(-LENGTH, None))
    steps = 4 if ON_GPU else 2
    alone = generated_logits(model, steps, input_ids=prompt, attention_mask=torch.ones_like(prompt))
    assert torch.equal(generated_logits(model, steps, **batch)[-1], alone[0])


def test_a_forward_with_right_padding_and_with_gradients(model):
    prompt, batch = prompt_and_batch(slice(LENGTH))
    with torch.no_grad():
        alone = model(prompt).logits
    assert torch.equal(model(**batch).logits[-1, :LENGTH], alone[0])
