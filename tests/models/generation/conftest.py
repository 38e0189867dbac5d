"""Fixtures for the tests of the replayed `generate`."""

import copy
from unittest import mock

import pytest
from support.families import stock_model

import tilewright as tw
from tilewright.models.generation import graphs


@pytest.fixture
def recordings():
    with mock.patch.object(graphs, "_new_step", wraps=graphs._new_step) as new_step:
        yield new_step


@pytest.fixture
def pair():
    stock = stock_model(num_hidden_layers=1).eval()
    tw.patch(model := copy.deepcopy(stock))
    return model, stock
