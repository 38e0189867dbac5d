"""What the tests' children do."""

import contextlib
import os
import random
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
from support import Calling, faults
from support.compiling import eventually
from triton.runtime.cache import FileCacheManager
from typer.testing import CliRunner

import tilewright as tw
from tilewright.aot.build import build_kernels
from tilewright.aot.crosscompile import trace
from tilewright.cli.main import app
from tilewright.runtime import native, workers
from tilewright.targets import SM90


def add(fault=None):
    """What `x + x` gives after an attempt to switch on, the calls that were ours, and the attempt's error."""
    error = None
    if fault:
        fault()
    try:
        tw.enable(include="add", device="cpu")
    except RuntimeError as raised:
        error = str(raised)
    x = torch.tensor([1.0, 2.0])
    return (x + x).tolist(), tw.report().ran, error


def negate(fake_driver, fault=None, barrier=None):
    """The binaries that `-x` launched, its result if it was PyTorch's, and the warnings."""
    if barrier:
        barrier.wait()
    binaries = faults.compile_for_sm90(fake_driver)
    if fault:
        fault()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = -torch.tensor([1.0, 2.0])
    return binaries, result.tolist() if tw.report().declined else None, [str(warning.message) for warning in caught]


def negate_without_waiting(fake_driver, fault=None):
    """Calls `-x` until its kernel is no longer awaited. Returns what ran then, and the warnings."""
    faults.compile_for_sm90(fake_driver, wait=False)
    if fault:
        fault()

    def is_settled():
        tw.report(reset=True)
        result = -torch.tensor([1.0, 2.0])
        assert tw.report().ran or result.tolist() == [-1, -2]
        return "still being compiled" not in str(tw.report().reasons)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        eventually(is_settled)
    return tw.report().ran, [str(warning.message) for warning in caught]


def fork_while_workers_compile(fake_driver):
    """The fork needs what its parent's workers are building. Returns its exit code, and what the parent ran."""
    faults.compile_for_sm90(fake_driver, wait=False)
    torch.ones(2).neg()
    server = workers.current()._server

    def in_child():
        ran, warned = negate_without_waiting(fake_driver)
        workers.stop()  # as its exit would
        return ran and not warned

    code = faults.forked(in_child)
    assert not server.poll()
    return code, negate_without_waiting(fake_driver)[0]


def add_ten_to_a_negated_view(way):
    """Returns the complex numbers whose conjugates' imaginary parts the view holds."""
    from gallery.plain import add_in_place

    z, tens, add = torch.tensor([[1j], [2j]]), torch.tensor([10.0]), add_in_place
    if way == "exported":
        add = torch.export.export(Calling(add_in_place), (torch.zeros(1), tens)).module()
    contexts = {"switched on": lambda: tw.enabled("all", device="cpu"), "in inference mode": torch.inference_mode}
    with contexts.get(way, contextlib.nullcontext)():
        for view in z.conj().imag:
            add(view, tens)
    return z.flatten().tolist()


def die_before_storing(suffix):
    replace = os.replace
    os.replace = lambda source, target: faults.die() if str(target).endswith(suffix) else replace(source, target)


def die_while_workers_compile():
    parent, put = os.getpid(), FileCacheManager.put

    def kill_and_carry_on(*args, **kwargs):
        if os.getppid() == parent:
            os.kill(parent, signal.SIGKILL)
        return put(*args, **kwargs)

    FileCacheManager.put = kill_and_carry_on
    x = torch.empty(8)
    build_kernels(trace(lambda: (x.neg(), x.abs()), (), SM90, "all"), SM90, None, {}, jobs=2)


def forbid_compiles():
    FileCacheManager.put = None


def tune(shapes, fault=None):
    if fault:
        fault()
    result = CliRunner().invoke(app, ["tune", str(shapes), "--device", "cpu", "--candidates", "1"])
    return result.exit_code, result.output


def die_at_the_second_winner():
    syncs = iter([os.fsync, faults.die])
    os.fsync = lambda descriptor: next(syncs)(descriptor)


def switch_during_backward(device, steps):
    """Each of eight threads trains, and turns the switch on or off from inside its backward passes."""
    names = ["mul", "add", "sum"]

    def train(seed):
        choices = random.Random(seed)

        def flip(_):
            with tw.enabled("all", include=choices.choice(names), device=device):
                time.sleep(0)
            tw.enable("all", include=names, device=device) if choices.random() < 0.5 else tw.disable()

        for _ in range(steps):
            x = torch.tensor([1.0, seed], device=device, requires_grad=True)
            square = x * x
            square.register_hook(flip)
            (square * x + square).sum().backward()
            assert x.grad.tolist() == [5, 3 * seed**2 + 2 * seed]

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(train, range(8)))
    tw.disable()
    ran = tw.report(reset=True).ran
    torch.ones(2, device=device) * 2
    assert "mul.Tensor" in ran and not tw.report().ran


def fork_while_others_work(forks):
    """The first fork comes while a thread is loading the native module. Returns the children's exit codes."""
    loading, done, build = threading.Event(), threading.Event(), native.build

    def slow_build():
        loading.set()
        time.sleep(0.2)
        return build()

    def switch():
        while not done.is_set():
            with tw.enabled(include=["add", "neg"], device="cpu"):
                torch.ones(random.randrange(1, 100)).neg()

    def route():
        while not done.is_set():
            tw.moe.route(torch.ones(random.randrange(1, 4), 4), 2)

    def in_child():
        tw.report(reset=True)
        return add() == ([2, 4], {"add.Tensor": 1}, None) and tw.moe.route(torch.eye(2), 1)[1].tolist() == [[0], [1]]

    native.build, codes = slow_build, []
    with ThreadPoolExecutor(2) as threads:
        work = [threads.submit(switch), threads.submit(route)]
        loading.wait()
        for _ in range(forks):
            codes.append(faults.forked(in_child))
            time.sleep(0.01)
        done.set()
        for future in work:
            future.result()
    return codes
