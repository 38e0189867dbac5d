"""The shortcuts that keep a product of a new size cheap to plan must change no decision."""

import random

import pytest
import torch

from tilewright.kernels.gemm import Problem, rank
from tilewright.kernels.gemm.heuristics import fast_mode, nvidia_costs
from tilewright.kernels.gemm.heuristics.choices import against_config
from tilewright.kernels.gemm.heuristics.ranking import against_winner
from tilewright.kernels.gemm.problem import Grouping, Layout, WeightFormat
from tilewright.targets import GFX942, INTERPRETER, SM90

pytestmark = pytest.mark.quick

BF16 = torch.bfloat16
SIZES = [1, 1, 7, 16, 64, 100, 511, 1024, 4096, 11008, 50257]


def _problems(count):
    seeded = random.Random(0)
    for _ in range(count):
        dtype = seeded.choice([BF16, BF16, torch.float32, torch.float64, torch.float8_e4m3fn])
        batch, layouts = seeded.choice([1, 1, 12]), seeded.choices(list(Layout), k=2)
        flags = [seeded.random() < chance for chance in (0.7, 0.2, 0.3)]
        packing = seeded.choice([WeightFormat.NONE, *WeightFormat]) if dtype is BF16 else WeightFormat.NONE
        yield Problem(*seeded.choices(SIZES, k=3), dtype, BF16, batch, *layouts, *flags, packing=packing)


def test_no_config_costs_less_than_the_least():
    for problem in _problems(300):
        ranking = rank(problem, SM90)
        assert nvidia_costs.least_cost_ns(problem) <= 1000 * ranking.candidates[0].total, problem


def test_fast_mode_decides_as_the_best_configs_time_would():
    verdicts = set()
    for problem in _problems(300):
        ranking = rank(problem, SM90)
        served = fast_mode.why_not(problem, ranking, SM90) is None
        assert served == fast_mode._wins(problem, 1000 * ranking.candidates[0].total), problem
        verdicts.add(served)
    assert verdicts == {False, True}


@pytest.mark.parametrize(("target", "reason"), [(SM90, "cuBLAS"), (GFX942, "not been timed")])
def test_a_large_product_is_declined_without_being_ranked(target, reason):
    problem = Problem(2000, 4160, 4160, BF16, BF16)
    ranking = rank(problem, target)
    assert reason in fast_mode.why_not(problem, ranking, target)
    assert "candidates" not in vars(ranking)


def test_a_pinned_tile_is_not_held_to_another_tiles_registers():
    problem = Problem(1, 160, 32, BF16, BF16, packing=WeightFormat.MXFP4, grouping=Grouping.CHOSEN, groups=4)
    assert rank(problem, SM90, (("block_k", 256), ("block_m", 1), ("block_n", 32), ("split_k", 1))).candidates


@pytest.mark.parametrize("target", [SM90, GFX942, INTERPRETER], ids=lambda target: target.name)
def test_every_candidate_may_be_stored_as_the_winner(target):
    for problem in _problems(60):
        ranking = rank(problem, target)
        assert not any(against_winner(candidate.config, ranking) for candidate in ranking.candidates), problem


@pytest.mark.parametrize("target", [SM90, GFX942], ids=lambda target: target.name)
def test_what_rules_a_config_out_does_not_depend_on_the_sizes(target):
    for dense in _problems(60):
        for problem in (dense, dense._replace(batch=1, grouping=Grouping.ROWS, groups=8, expected=dense.m)):
            ranking = rank(problem, target)
            for config, reason in [*ranking.rejected, *((c.config, None) for c in ranking.candidates)]:
                assert against_config(config, ranking.problem, target) == reason, (problem, config)
