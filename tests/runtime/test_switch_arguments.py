"""A value that the switch or `patch` does not expect gives a result, or an error that names the cause."""

import pytest
import torch
import torch.nn.functional as F
from support import ours

import tilewright as tw
from tilewright.runtime.switch import _PARTS, _resolve, current_settings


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


@pytest.mark.parametrize(
    ("function", "overloads"),
    [
        (F.batch_norm, ["native_batch_norm", "_native_batch_norm_legit", "cudnn_batch_norm_backward"]),
        (F.batch_norm, ["_batch_norm_with_update", "miopen_batch_norm", "batch_norm_backward"]),
        (F.dropout, ["native_dropout", "native_dropout_backward"]),
        (F.max_pool2d, ["max_pool2d_with_indices", "max_pool2d_with_indices_backward"]),
        (F.nll_loss, ["nll_loss_forward", "nll_loss2d_forward", "nll_loss2d_backward"]),
        (F.scaled_mm, ["_scaled_mm", "_scaled_mm_v2"]),
    ],
)
def test_a_function_covers_each_back_end(function, overloads):
    assert _resolve("include", function) >= set(overloads)


def add(x, y):
    """Not PyTorch's, whatever its name."""


@pytest.mark.parametrize("argument", ["include", "exclude"])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("matmul", r"runs it as other operators, so name those: \['mm', 'bmm', 'mv'\]"),
        (F.linear, r"name those: \['addmm'"),
        (F.scaled_dot_product_attention, "name those: .*flash_attention"),
        (F.conv2d, r"name those: \['convolution'\]"),
        ("einsum", "PyTorch has it, and may run it as other operators"),
        ("tilewright::attention", "covers only PyTorch's operators"),
        *[(x, "takes PyTorch's operators") for x in (5, True, b"add", [None], [["add"]], add, torch.nn.ReLU, torch.nn)],
    ],
)
def test_anything_else_is_refused_by_cause(argument, value, message):
    with pytest.raises(ValueError, match=f"^{argument}.*{message}"):
        served_names(**{argument: value})


@pytest.mark.parametrize("name", _PARTS)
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
