import json
import multiprocessing
import os
import runpy
import shutil
import signal
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from support.commands import succeeds

from tilewright.aot import dry_run
from tilewright.core import Policy, Spec
from tilewright.kernels.gemm import GemmConfig, Layout, Problem, rank
from tilewright.kernels.gemm.heuristics.ranking import Winner
from tilewright.kernels.gemm.revision import code_digest
from tilewright.runtime.formats import records
from tilewright.runtime.formats import store as store_module
from tilewright.runtime.formats.store import Entry, Scope, Store, Winners
from tilewright.runtime.formats.workload import Call
from tilewright.targets import SM90

SAMPLE = Path(__file__).parent / "samples/entry-v1.json"
SCOPE = Scope("sm90", "NVIDIA H200")
PROBLEM = Problem(100, 512, 1024, torch.bfloat16, torch.bfloat16)
CONFIG = GemmConfig(block_m=32, block_n=64, block_k=32, group_m=3, split_k=2)
WINNER = Winner(PROBLEM, CONFIG, 7.5, 9.25, True)

# The children touch neither a GPU nor another thread's locks.
forks = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
_FORK = multiprocessing.get_context("fork")


def _found(store, problem=PROBLEM, target="sm90", card=SCOPE.card):
    return Winners(store, target, card).get(problem)


def test_the_sample_of_version_1_opens(tmp_path):
    shutil.copy(SAMPLE, tmp_path)
    assert Store(tmp_path).read() == ([Entry(SCOPE._replace(triton="3.6.0", outdated=True), WINNER)], [])


@pytest.mark.parametrize("revision", [{}, {"revision": "0123456789abcdef"}], ids=["none", "another"])
def test_a_winner_from_another_kernel_is_listed_but_not_preferred(store, revision):
    path = store.write(Entry(SCOPE, WINNER))
    entry = json.loads(path.read_text())
    del entry["revision"]
    path.rename(path.with_stem("old")).write_text(json.dumps(entry | revision))
    winners = Winners(store, *SCOPE[:2])
    assert (winners.get(PROBLEM), winners.get(PROBLEM, outdated=True)) == (None, WINNER)
    assert _stored_ranking(store) == rank(PROBLEM, SM90)
    assert "not used because the kernel has changed" in succeeds("info")
    assert _ranking(store, newer := replace(CONFIG, group_m=5)).winner.config == newer


_KERNEL = """
import triton
import triton.language as tl

LIMIT = tl.constexpr(4)

@triton.jit
def helper(value, bound):
    return tl.maximum(value, bound.low) + LIMIT

@triton.jit
def kernel(first, second):
    # remark
    tl.store(first, helper(1, second))
"""


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("# remark", '"A docstring."', True),
        ("helper", "clamp", True),
        ("value", "item", True),
        ("low", "least", True),
        ("maximum", "minimum", False),
        (" + ", " - ", False),
        ("(4)", "(8)", False),
        ("(1, ", "(2, ", False),
        ("store(first", "store(second", False),
    ],
)
def test_the_revision_follows_the_code_and_not_its_wording(tmp_path, old, new, same):
    digests = set()
    for name, source in (("before.py", _KERNEL), ("after.py", _KERNEL.replace(old, new))):
        (tmp_path / name).write_text(source)
        digests.add(code_digest(runpy.run_path(str(tmp_path / name))["kernel"]))
    assert len(digests) == (1 if same else 2)


def test_a_winner_serves_its_bucket_on_its_own_card_target_and_triton(store):
    store.write(Entry(SCOPE._replace(triton="2.0.0"), WINNER))
    assert _found(store) is None
    store.write(Entry(SCOPE, WINNER))
    assert _found(store) == _found(store, PROBLEM._replace(m=101)) == WINNER
    assert _found(store, PROBLEM._replace(m=1000)) is _found(store, PROBLEM._replace(w=Layout.LINE_MAJOR)) is None
    assert _found(store, card="NVIDIA H100") is _found(store, target="sm80") is None


def test_the_store_is_read_on_first_use_and_once(store):
    winners = Winners(store, *SCOPE[:2])
    path = store.write(Entry(SCOPE, WINNER))
    assert winners.get(PROBLEM) == WINNER
    path.unlink()
    assert winners.get(PROBLEM) == WINNER


def test_an_entry_outlives_new_fields(store, monkeypatch):
    path = store.write(Entry(SCOPE, WINNER))
    entry = json.loads(path.read_text())
    del entry["problem"]["gated"], entry["config"]["realign"]
    path.write_text(json.dumps(entry))
    assert _found(store) == WINNER

    later = NamedTuple("later", [*records._field_types(Problem).items(), ("experts", int)])
    later._field_defaults = Problem._field_defaults | {"experts": 0}
    later.bucket = lambda self: later(*PROBLEM.bucket(), self.experts)
    for module in (records, store_module):
        monkeypatch.setattr(module, "Problem", later)
    winner = _found(store, later(*PROBLEM, 0))
    assert winner.config == CONFIG and store.write(Entry(SCOPE, winner)) == path


def test_copying_one_store_over_another_merges_them(store, tmp_path):
    other, second = Store(tmp_path / "other"), WINNER._replace(problem=PROBLEM._replace(k=64))
    other.write(Entry(SCOPE, second))
    store.write(Entry(SCOPE, WINNER))
    shutil.copytree(other.folder, store.folder, dirs_exist_ok=True)
    shutil.rmtree(other.folder)
    assert (_found(store), _found(store, second.problem)) == (WINNER, second)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:100], "not valid JSON"),
        (lambda text: "\0" * len(text), "not valid JSON"),
        (lambda text: "[]", "lacks"),
        (lambda text: "[" * 60_000, "nested too deeply"),
        (lambda text: text + " " * 2**16, "over the limit"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "has version 2"),
        (lambda text: text.replace('"block_m": 32', '"block_m": 33'), "block_m=33"),
        (lambda text: text.replace('"block_m": 32,', ""), "lacks a block size"),
        (lambda text: text.replace('"realign"', '"clusters"'), "no field 'clusters'"),
        (lambda text: text.replace('"gated"', '"sparse"'), "no field 'sparse'"),
        (lambda text: text.replace('"m": 100', '"m": "100"'), "m must be an integer"),
        (lambda text: text.replace("bfloat16", "load"), "no dtype 'load'"),
    ],
)
def test_a_damaged_or_later_entry_is_reported_and_skipped(store, damage, cause):
    path = store.write(Entry(SCOPE, WINNER))
    path.write_text(damage(path.read_text()))
    sound = WINNER._replace(problem=PROBLEM._replace(k=64))
    store.write(Entry(SCOPE, sound))
    winners = Winners(store, *SCOPE[:2])
    with pytest.warns(RuntimeWarning, match=f"{path.name}.*{cause}"):
        assert winners.get(PROBLEM) is None
    assert winners.get(sound.problem) == sound
    info = succeeds("info")
    assert f"{store.folder} (1 entry)" in info and f"skipped {path}" in info


def _write_many(store, writer):
    for turn in range(10):
        store.write(Entry(SCOPE, WINNER._replace(microseconds=writer)))
        store.write(Entry(SCOPE, WINNER._replace(problem=PROBLEM._replace(batch=2 + 10 * writer + turn))))
        assert not store.read()[1]


@forks
def test_many_processes_write_at_once(store):
    writers = [_FORK.Process(target=_write_many, args=(store, number)) for number in range(8)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    entries, skipped = store.read()
    assert [writer.exitcode for writer in writers] == [0] * 8 and not skipped
    assert sorted(entry.winner.problem.batch for entry in entries) == list(range(1, 82))


def _die_while_writing(store):
    def half_written(descriptor):
        os.ftruncate(descriptor, 100)
        os.kill(os.getpid(), signal.SIGKILL)

    os.fsync = half_written
    store.write(Entry(SCOPE, WINNER._replace(microseconds=1.0)))


@forks
def test_a_killed_writer_leaves_the_old_entry_and_blocks_nobody(store):
    store.write(Entry(SCOPE, WINNER))
    writer = _FORK.Process(target=_die_while_writing, args=(store,))
    writer.start()
    writer.join()
    assert writer.exitcode == -signal.SIGKILL and store.read() == ([Entry(SCOPE, WINNER)], [])
    store.write(Entry(SCOPE, WINNER._replace(microseconds=2.0)))
    assert _found(store).microseconds == 2.0


def _ranking(store, config, **policy):
    store.write(Entry(SCOPE, WINNER._replace(config=config)))
    return _stored_ranking(store, **policy)


def _stored_ranking(store, **policy):
    x, w = Spec(0, torch.bfloat16, (100, 1024), (1024, 1)), Spec(1, torch.bfloat16, (1024, 512), (1, 1024))
    return dry_run.plan(Call("mm", (x, w), Policy("all", **policy)), SM90, Winners(store, *SCOPE[:2])).rankings[0]


@pytest.mark.parametrize("pins", [(), (("block_m", 32),)])
def test_the_planner_puts_a_winner_before_its_own_ranking(store, pins):
    ranking = _ranking(store, CONFIG, pins=pins)
    assert ranking.winner == WINNER and ranking.candidates[0].config == CONFIG
    assert ranking.candidates[1:] == rank(PROBLEM, SM90, pins).candidates


def test_under_batch_invariance_a_winner_that_is_a_candidate_moves_up(store):
    *others, last = rank(PROBLEM, SM90, batch_invariant=True).candidates
    assert _ranking(store, last.config, batch_invariant=True).candidates == (last, *others)


@pytest.mark.parametrize(
    ("config", "policy"),
    [
        (CONFIG, {"pins": (("block_m", 64),)}),
        (CONFIG, {"batch_invariant": True}),
        (replace(CONFIG, split_k=1), {"batch_invariant": True}),
        (replace(CONFIG, block_k=1024, num_stages=8), {}),
        (replace(CONFIG, fused_scatter=True), {}),
        (replace(CONFIG, compiler_options=(("waves_per_eu", 2),)), {}),
    ],
)
def test_a_winner_that_cannot_apply_is_passed_over(store, config, policy):
    assert _ranking(store, config, **policy) == rank(PROBLEM, SM90, **policy)
