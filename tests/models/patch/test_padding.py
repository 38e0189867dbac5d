"""A left-padded batch trains on the gradients that the stock model gives."""

import pytest
import torch
from support import DEVICE
from support.families import assert_close, layers_that_ran, loss_and_gradients, twins

pytest.importorskip("transformers")


@pytest.mark.parametrize(("family", "implementation"), [("llama", "eager"), ("llama", "sdpa"), ("gpt_oss", "eager")])
def test_left_padding_keeps_the_gradients(family, implementation):
    """Under "eager" every key of a pad has the lowest bias, and the last pad predicts the first token."""
    model, stock = twins(family, attn_implementation=implementation)
    ids = torch.tensor([[0, 0, 0, 7, 41, 12]], device=DEVICE)
    batch = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    for each in (model, stock):  # a pad's embedding starts as zeros, which would hide its gradients
        each.get_input_embeddings().weight.data[0] = each.get_input_embeddings().weight.data[1]
    assert model.config._attn_implementation == implementation
    assert_close(loss_and_gradients(model, **batch), loss_and_gradients(stock, **batch))
    assert "attention_backward" in layers_that_ran()
