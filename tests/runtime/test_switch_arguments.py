"""A value that the switch or `patch` does not expect gives a result, or an error that names the cause."""

import pytest
import torch
import torch.nn.functional as F
from support import ours

import tilewright as tw
from tilewright.runtime.switch import current_settings


def served_names(**settings):
    with ours(**settings):
        return current_settings().names


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (torch.add, "add"),
        (F.softmax, "softmax"),
        (F.gelu, "gelu"),
        (torch.Tensor.mul_, "mul_"),
        (torch.ops.aten.mm, "mm"),
    ],
)
def test_a_function_stands_for_its_name(function, name):
    assert served_names(include=function) == served_names(include=[function]) == served_names(include=name) != set()
    assert served_names(exclude=function) == served_names(exclude=name)


def add(x, y):
    """Not PyTorch's, whatever its name."""


@pytest.mark.parametrize("argument", ["include", "exclude"])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("matmul", r"runs it as other operators, so name those: \['mm', 'bmm', 'mv'\]"),
        (F.linear, r"name those: \['addmm'"),
        (F.scaled_dot_product_attention, "name those: .*flash_attention"),
        ("einsum", "PyTorch has it, and may run it as other operators"),
        ("tilewright::attention", "covers only PyTorch's operators"),
        *[(x, "takes PyTorch's operators") for x in (5, True, b"add", [None], [["add"]], add, torch.nn.ReLU, torch.nn)],
    ],
)
def test_anything_else_is_refused_by_cause(argument, value, message):
    with pytest.raises(ValueError, match=f"^{argument}.*{message}"):
        served_names(**{argument: value})


@pytest.mark.parametrize("name", ["matmul", "linear", "cross_entropy", "scaled_dot_product_attention"])
def test_the_names_that_an_error_suggests_are_accepted(name):
    with pytest.raises(ValueError, match="name those") as error:
        served_names(exclude=name)
    assert served_names(exclude=eval(str(error.value).rpartition(": ")[2].rstrip("."))) < served_names()


def test_a_string_is_no_flag():
    with pytest.raises(TypeError, match="batch_invariant must be True or False"):
        served_names(batch_invariant="false")
    pytest.importorskip("transformers")
    with pytest.raises(TypeError, match="fuse_loss must be True or False"):
        tw.patch(torch.nn.ReLU(), fuse_loss="no")
