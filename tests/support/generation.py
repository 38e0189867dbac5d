"""Calls `generate`, and compares it with stock."""

import torch

import tilewright as tw
from support import ON_GPU, ours
from support.families import assert_close, padded_batch

GREEDY = {"do_sample": False, "eos_token_id": None, "max_new_tokens": 3}
LOGITS = GREEDY | {"output_logits": True, "return_dict_in_generate": True}


def switch(**settings):
    return ours(include=None if ON_GPU else [], **settings)


def one_row():
    return {"input_ids": padded_batch()["input_ids"][:1]}


def logits_of(model, **options):
    return torch.stack(model.generate(**one_row() | LOGITS | options).logits).float()


def reasons():
    calls = tw.report(reset=True).modules["generate"]
    assert calls.fused + calls.stock
    return list(calls.reasons)


def assert_as_stock(model, stock, why=None, **options):
    expected = logits_of(stock, **options)
    tw.report(reset=True)
    with switch():
        assert_close(logits_of(model, **options), expected)
    assert reasons() == ([why] if why else [])
