"""A short run of scripts/fuzz.py, and proof that it finds the faults that it is aimed at."""

import re
import tempfile
from contextlib import suppress

import fuzz
import pytest
from fuzzing.calls import arguments_for
from fuzzing.draw import Draw, Pair
from fuzzing.own import FUNCTIONS
from fuzzing.pairs import FAMILIES
from support import DEVICE, ON_GPU
from support.planted import planted

from tilewright.core import REGISTRY, Decline
from tilewright.core.layout import contiguous_strides
from tilewright.core.op import OWN_OPS


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return lambda *args: (fuzz.main(["--jobs", "0", "--device", "cpu", *map(str, args)]), capsys.readouterr().out)


def test_a_short_run_finds_nothing(run):
    """On a GPU each family compiles, so it takes a few."""
    families = ["--only", "add", "sum", "_softmax"] if ON_GPU else ["--own", 0]
    failed, output = run("--calls", 300, "--device", DEVICE, *families)
    assert not failed and re.search(r"^30\d calls ran on our kernels.* 0 mismatches", output), output


def test_a_short_run_of_our_own_functions_finds_nothing(run, slow):
    failed, output = run("--calls", 6 * len(FUNCTIONS), "--only", "tw")
    assert not failed and f"in {len(FUNCTIONS)} of {len(FUNCTIONS)} families, with 0 mismatches" in output, output


def test_every_overload_has_a_rule_for_its_arguments():
    for op in filter(lambda op: op.runs_on("cpu"), REGISTRY.values()):
        with suppress(RuntimeError, ValueError, IndexError, TypeError):
            assert arguments_for(Draw(Pair(op.family, 0, 0), "cpu"), op)


def test_a_twin_makes_one_other_choice():
    twists = set()
    for number in range(40):
        first = Draw(Pair("add", number, number), "cpu")
        first.tensor("x", (4, 6))
        (twin := first.twin()).tensor("x", (4, 6))
        changed = {name for name in first.choices.keys() & twin.choices if first.choices[name] != twin.choices[name]}
        assert changed == {twin.twist} or changed == {twin.twist, "x.dtype"} == {"dtype", "x.dtype"}
        twists.add(twin.twist)
    assert {"dtype", "x.layout", "x.offset", "values"} <= twists


def test_a_plan_that_is_blind_to_strides_is_found_by_a_twin_and_replayed(run, monkeypatch):
    right = REGISTRY["neg"].planner
    monkeypatch.setitem(FAMILIES, "neg", ["neg"])
    with planted("neg", lambda p, x: right(p, x._replace(strides=contiguous_strides(x.shape)))):
        failed, output = run("--only", "neg", "--calls", 150)
        pairs = re.findall(r"--replay (\S+)\nThe twin of a call that was right: self.layout", output)
        assert failed and pairs and re.search(r"^15\d calls ran", output, re.MULTILINE), output
        assert run("--replay", pairs[0])[0]
    assert run("--replay", pairs[0]) == (False, "3 calls ran on our kernels, and agreed\n")


def test_a_gradient_that_is_blind_to_strides_is_found_and_replayed(run):
    name = "tilewright::glu_backward"
    right = OWN_OPS[name].planner
    with planted(name, lambda p, grad, *rest: right(p, grad._replace(strides=contiguous_strides(grad.shape)), *rest)):
        failed, output = run("--only", "tw.glu", "--calls", 60)
        pairs = re.findall(r"--replay (\S+)\n(?:The twin.*\n)?.*gate's gradient differs", output)
        assert failed and pairs and run("--replay", pairs[0])[0], output
    assert not run("--replay", pairs[0])[0]


def test_a_key_that_is_blind_to_a_number_is_found_by_a_twin(run, slow):
    name, scales = "tilewright::attention", {}
    right = OWN_OPS[name].planner
    with planted(name, lambda p, *args: right(p, *args[:7], scales.setdefault(args[:7], args[7]), *args[8:])):
        failed, output = run("--only", "tw.attention", "--calls", 90)
    assert failed and re.search(r"was right: scale is .*\n.*the result differs", output), output


def test_a_run_in_which_no_call_is_served_ends_and_fails(run, monkeypatch):
    def decline(*args):
        raise Decline("never")

    monkeypatch.setitem(FAMILIES, "neg", ["neg"])
    with planted("neg", decline):
        failed, output = run("--only", "neg")
    assert failed and output.startswith("No call ran of neg\n0 calls ran")


def test_a_write_past_the_output_is_found(run):
    right = REGISTRY["zero_"].planner

    def one_too_many(p, x):
        end = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.strides))
        right(p, x._replace(shape=(), strides=(), offset=end * x.dtype.itemsize, aligned=False))
        return right(p, x)

    with planted("zero_", one_too_many):
        failed, output = run("--replay", "zero/0/1")
    assert failed and "zero_ wrote outside its output" in output
