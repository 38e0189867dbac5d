"""General plans serve new sizes without Python, and give exactly the planner's own plan."""

import operator
from random import Random

import pytest
import torch
from fuzz_general_plans import FAMILIES, planning_for, run_round
from support import DEVICE, randn

import tilewright as tw
from tilewright import targets
from tilewright.core.sizes import Opcode, Trace, are_multiples, maximum, minimum
from tilewright.operators.library import Operator
from tilewright.runtime import native
from tilewright.runtime.override import OVERRIDES, Override


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_served_by_general_plans_that_pass_the_audit(family):
    with planning_for(targets.named("sm90")):
        _, served = run_round(family, Random(0), 60, mode="all" if family in ("random", "convolution") else "fast")
    assert served > 0
    assert not {override.op.name: override.untraced for override in OVERRIDES.values() if override.untraced}


@pytest.mark.quick
def test_new_sizes_get_the_right_answers_and_no_planner(monkeypatch):
    inputs = [randn(rows, 40 + 4 * rows) for rows in range(3, 12)]
    expected = [x.mul(2).softmax(-1).mean(-1) for x in inputs[:5]]
    with tw.enabled("all", device=DEVICE):
        for x in inputs:
            x.mul(2).softmax(-1).mean(-1)
        native.load().clear_exact_plans()
        native.load().set_audit(False)
        monkeypatch.setattr(Override, "_plan", lambda *args: pytest.fail("a planner ran"))
        tw.report(reset=True)
        found = [x.mul(2).softmax(-1).mean(-1) for x in inputs[:5]]
    assert sum(tw.report().ran.values()) == 15
    torch.testing.assert_close(found, expected)


def test_a_call_that_is_declined_at_any_size_needs_no_planner(monkeypatch):
    inputs = [randn(rows, 4).cfloat() for rows in (3, 4, 0, 6)]
    with tw.enabled("all", device=DEVICE, include="neg"):
        for x in inputs[:2]:
            x.neg()
        native.load().set_audit(False)
        monkeypatch.setattr(Override, "_plan", lambda *args: pytest.fail("a planner ran"))
        for x in inputs[2:]:
            x.neg()
    assert tw.report().reasons == {"neg": {"complex64 is not served": 4}}


def test_the_audit_catches_a_planner_that_hides_its_use_of_a_size():
    def planner(p, x):
        return p.empty((getattr(x.shape[0], "value", x.shape[0]),), x.dtype)

    hiding = Operator("hiding", "(Tensor x) -> Tensor", planner, torch.empty_like)
    with pytest.raises(RuntimeError, match="differs from the exact one"):
        for length in range(2, 6):
            hiding(randn(length))


def _run(program, inputs):
    """The registers, or None if a guard fails."""
    functions = {
        **{Opcode.ADD: operator.add, Opcode.SUBTRACT: operator.sub, Opcode.MULTIPLY: operator.mul},
        **{Opcode.FLOOR_DIVIDE: operator.floordiv, Opcode.MODULO: operator.mod, Opcode.BIT_OR: operator.or_},
        **{Opcode.MINIMUM: min, Opcode.LESS: operator.lt, Opcode.EQUAL: operator.eq},
        Opcode.BIT_LENGTH: lambda a, _: a.bit_length(),
    }
    registers = []
    for opcode, a, b in program:
        if opcode is Opcode.GUARD and registers[a] != b:
            return None
        simple = {Opcode.INPUT: inputs[a % len(inputs)], Opcode.CONSTANT: b, Opcode.GUARD: 0}
        registers.append(simple[opcode] if opcode in simple else functions[opcode](registers[a], registers[b]))
    return registers


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: -(-a // 4) * (7 - b) % 5,
        lambda a, b: max(a, b) + minimum(a, 3) - maximum(b, 9),
        lambda a, b: a if are_multiples(4, a, b) else b + a.bit_length(),
        lambda a, b: a if a <= 6.5 or b > 1e30 else abs(b - a),
        lambda a, b: [4, 5, 6][a % 3] + b,
        lambda a, b: int(a * 0.5) + b if a != b else a,
    ],
)
def test_a_trace_gives_the_functions_result_wherever_its_guards_pass(function):
    random, passed = Random(0), 0
    for _ in range(20):
        trace = Trace()
        result = trace.register(function(*[trace.input(random.randrange(16)) for _ in range(2)]))
        for inputs in [(a, b) for a in range(16) for b in range(16)]:
            if registers := _run(trace.program, inputs):
                assert registers[result] == function(*inputs)
                passed += 1
    assert passed > 200


def test_a_few_general_plans_serve_the_experts_at_any_number_of_tokens():
    up, down = (torch.empty(8, width, 128, dtype=torch.bfloat16) for width in (256, 128))
    with planning_for(targets.named("sm90")):
        _, before = native.load().general_counts()
        for count in range(2100, 4000, 19):
            x, ids = torch.empty(count, 128, dtype=torch.bfloat16), torch.empty(count, 2, dtype=torch.int64)
            tw.moe.experts(x, up, down, ids, x.new_empty(count, 2))
        assert native.load().general_counts()[1] - before >= 80
