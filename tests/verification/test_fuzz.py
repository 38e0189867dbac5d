"""A short run of scripts/fuzz.py, and proof that it finds the faults that it is aimed at."""

import re
import tempfile

import fuzz
import pytest
from fuzzing.draw import Draw, Pair
from fuzzing.pairs import FAMILIES
from support import DEVICE, ON_GPU
from support.planted import planted

from tilewright.core import REGISTRY
from tilewright.core.layout import contiguous_strides


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return lambda *args: (fuzz.main(["--jobs", "0", "--device", "cpu", *map(str, args)]), capsys.readouterr().out)


def test_a_short_run_finds_nothing(run):
    """On a GPU each family compiles, so it takes a few."""
    failed, output = run("--calls", 300, "--device", DEVICE, *(["--only", "add", "sum", "_softmax"] if ON_GPU else []))
    assert not failed and re.search(r"^30\d calls ran on our kernels.* 0 mismatches", output), output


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


def test_a_write_past_the_output_is_found(run):
    right = REGISTRY["zero_"].planner

    def one_too_many(p, x):
        end = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.strides))
        right(p, x._replace(shape=(), strides=(), offset=end * x.dtype.itemsize, aligned=False))
        return right(p, x)

    with planted("zero_", one_too_many):
        failed, output = run("--replay", "zero/0/1")
    assert failed and "zero_ wrote outside its output" in output
