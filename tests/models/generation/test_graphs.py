"""Kept steps: interruptions, threads, streams, and freeing them."""

import gc
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import pytest
import torch
import transformers
from support import DEVICE, ON_GPU, ours
from support.families import assert_close, padded_batch, stock_model
from support.generation import assert_as_stock, logits_of, reasons, switch

import tilewright as tw
from tilewright.models.generation import graphs, program


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_an_interruption_leaves_the_model_usable(pair, recordings, error):
    def keys_left_by(model):
        streamer, cache = mock.Mock(**{"put.side_effect": [None, None, error]}), transformers.DynamicCache()
        with pytest.raises(error):
            logits_of(model, streamer=streamer, past_key_values=cache, max_new_tokens=9)
        return cache.layers[0].keys

    expected = keys_left_by(pair[1])
    with switch():
        assert_close(keys_left_by(pair[0]), expected)
    assert_as_stock(*pair, max_new_tokens=2)
    assert recordings.call_count == 1


def test_two_threads(pair):
    model, stock = pair
    prompts = [{"input_ids": torch.randint(1, 64, (1, n), device=DEVICE)} for n in (2, 3) * (8 if ON_GPU else 1)]
    expected = [logits_of(stock, **prompt) for prompt in prompts]
    with switch(), ThreadPoolExecutor(2) as threads:
        assert_close(list(threads.map(lambda prompt: logits_of(model, **prompt), prompts)), expected)
    assert not reasons()


def test_the_switch_may_be_turned_off_between_tokens(pair):
    model, stock = pair
    streamer = mock.Mock(**{"put.side_effect": lambda tokens: streamer.put.call_count == 3 and tw.disable()})
    expected = logits_of(stock, max_new_tokens=5)
    tw.enable("all", include=None if ON_GPU else [], device=DEVICE)
    assert_close(logits_of(model, streamer=streamer, max_new_tokens=5), expected)
    assert "the switch changed" in reasons()[0]
    assert_as_stock(*pair)


_AT_EXIT = """
import atexit, sys, threading, tilewright as tw
from support import DEVICE, ON_GPU
from support.families import stock_model
from support.generation import GREEDY, one_row

model, prompt = stock_model(num_hidden_layers=1).eval(), one_row()
expected = model.generate(**prompt, **GREEDY).tolist()

def generate(moment):
    print(moment, model.generate(**prompt, **GREEDY).tolist() == expected, flush=True)

atexit.register(generate, "late handler")
tw.patch(model)
tw.enable("all", include=None if ON_GPU else [], device=DEVICE)
generate("main")
atexit.register(lambda: print(tw.report().modules["generate"].fused))
atexit.register(generate, "early handler")
threading.Thread(target=lambda: (threading.main_thread().join(), generate("thread"))).start()
sys.exit(3)
"""


def test_kept_steps_and_compile_workers_at_every_stage_of_exit(slow):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TILEWRIGHT_COMPILE_WORKERS": "2"}
    result = subprocess.run([sys.executable, "-c", _AT_EXIT], env=environment, capture_output=True, text=True)
    expected = ["main True", "thread True", "early handler True", "3", "late handler True"]
    assert (result.returncode, result.stdout.splitlines()) == (3, expected), result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("error", [None, KeyboardInterrupt, torch.OutOfMemoryError])
def test_a_capture_leaves_the_generator_to_others_and_may_be_interrupted(pair, error):
    run, drawn = program.Program.run, []

    def run_and_draw(*args):
        if torch.cuda.is_current_stream_capturing():
            with ThreadPoolExecutor(1) as thread:
                drawn.append(thread.submit(torch.rand, 2, device=DEVICE).result())
            if error:
                run(*args)
                raise error
        return run(*args)

    torch.manual_seed(1)
    expected = [torch.rand(2, device=DEVICE) for _ in range(2)]
    torch.manual_seed(1)
    with mock.patch.object(program.Program, "run", run_and_draw), switch(), suppress(KeyboardInterrupt):
        logits_of(pair[0])
    assert_close([*drawn, torch.rand(2, device=DEVICE)], expected)
    assert_as_stock(*pair)


@pytest.mark.gpu
def test_another_stream(pair):
    assert_as_stock(*pair)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        assert_as_stock(*pair)


@pytest.mark.parametrize("how", ["undo", "free_graphs", "del"])
def test_what_is_kept_is_freed(how):
    model = stock_model(num_hidden_layers=1).eval()
    changes = tw.patch(model)
    with switch():
        logits_of(model, max_new_tokens=2)
    kept = [weakref.ref(graphs._kept[model].idle[0].step)]
    gc.disable()
    try:
        if how == "del":
            kept.append(weakref.ref(model.lm_head.weight))
            del model, changes
        else:
            getattr(changes, how)()
            assert ("generate" in vars(model)) == (how != "undo")
        assert [ref() for ref in kept] == [None] * len(kept)
    finally:
        gc.enable()


def test_a_row_has_the_same_bits_in_any_batch(slow):
    model = stock_model("qwen3").bfloat16().eval()
    tw.patch(model)
    batch, steps = padded_batch(), 80 if ON_GPU else 3
    with ours(batch_invariant=True):
        alone = logits_of(model, input_ids=batch["input_ids"][1:, 2:], max_new_tokens=steps)
        assert torch.equal(logits_of(model, **batch, max_new_tokens=steps)[:, 1:], alone)
    assert not reasons()
