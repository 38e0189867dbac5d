"""`count_unserved=True`: the report names the device operators that a run used and we lack."""

import pickle
import threading

import pytest
import torch
from support import DEVICE, ours, randn

import tilewright as tw
from tilewright.aten.unserved import unserved_kernels
from tilewright.runtime.report import Report

pytestmark = pytest.mark.quick


def test_calls_are_counted_in_backward_and_in_other_threads():
    x = (randn(5).abs() + 1).requires_grad_()
    with ours(count_unserved=True):
        y = x.digamma()
        (worker := threading.Thread(target=y.sum().backward)).start()
        worker.join()
        x.detach()[1:].digamma()
    report = tw.report(reset=True)
    assert report.unserved == {"digamma": 2, "polygamma": 1} and report.ran and not report.declined
    assert torch.equal(y, x.digamma()) and torch.equal(x.grad, x.polygamma(1))
    rows = [line.split() for line in str(report).splitlines()[-3:]]
    assert rows == [["unserved", "overload", "calls"], ["digamma", "2"], ["polygamma", "1"]]
    assert not tw.report().unserved


def test_composites_views_allocations_and_excluded_operators_are_left_out():
    x = randn(4, 4).requires_grad_()
    with ours(count_unserved=True, exclude="neg"):
        x.view(2, 8).t()[1].unfold(0, 2, 2).detach().neg()
        x[0].diag_embed().sum().backward()
        torch.empty(3, device=DEVICE).resize_(5).is_set_to(x), x[0, 0].item()
    assert tw.report().ran and not tw.report().unserved


def test_arguments_that_no_planner_sees_reach_pytorch_and_its_errors_come_back():
    def draw():
        return torch.poisson(rates, torch.Generator(DEVICE).manual_seed(1))

    rates = randn(9).abs()
    with ours(count_unserved=True):
        drawn = draw()
        with pytest.raises(RuntimeError, match="negative n"):
            rates.polygamma(-1)
    assert torch.equal(drawn, draw()) and tw.report().unserved == {"poisson": 1, "polygamma": 1}


def test_the_dispatcher_is_untouched_unless_asked():
    def tables():
        return [torch._C._dispatch_dump(op.overload.name()) for op in unserved_kernels(DEVICE)]

    before = tables()
    with ours():
        with ours(count_unserved=True):
            assert all("Tilewright" in table for table in tables())
        assert tables() == before
        randn(3).digamma()
    assert not tw.report().unserved and "unserved" not in str(tw.report())


def test_an_earlier_report_has_none():
    old = Report({"neg": 1}, {}, {}, 0)
    del vars(old)["unserved"]
    assert pickle.loads(pickle.dumps(old)) == Report({"neg": 1}, {}, {}, 0)
