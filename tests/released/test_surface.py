"""Every public name, argument, flag, environment variable and operator of release 0.1.0 is still there."""

import json

import pytest
import torch
from support.docs import ROOT

import tilewright as tw
from released import FROZEN, calls, surface  # noqa: F401 (`calls` defines a user's operators)

RELEASED = json.loads((FROZEN / "surface.json").read_text())


def test_a_signature_only_gains_parameters_that_have_defaults():
    today = surface.signatures()
    assert RELEASED["signatures"].keys() <= today.keys()
    for name, old in RELEASED["signatures"].items():
        if old is not None:
            new, count = today[name], len(old["positional"])
            assert new["positional"][:count] == old["positional"], name
            later = {*new["positional"][count:], *new["keyword"]}
            assert later >= set(old["keyword"]), name
            assert all("=" in text or "*" in text for text in later - set(old["keyword"])), name


def test_a_command_only_gains_optional_flags():
    today = surface.commands()
    for name, old in RELEASED["commands"].items():
        assert [text for text in today[name] if text in old] == old, name
        assert not [text for text in today[name] if text not in old and text.endswith("required")], name


def test_each_environment_variable_is_still_read():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    assert [name for name in RELEASED["variables"] if f'"{name}"' not in source] == []


def test_each_overload_is_still_served_and_each_target_still_named():
    assert set(RELEASED["ops"].split()) <= set(tw.ops())
    assert all(tw.target(name).cores for name in RELEASED["targets"])


@pytest.mark.parametrize("name", RELEASED["schemas"])
def test_a_schema_only_gains_trailing_arguments_that_have_defaults(name):
    def described(arguments):
        """Only autograd calls a backward operator, and by position, so its arguments may be renamed."""
        named = not name.endswith(("_backward", "_gradient"))
        return [(named and x.name, str(x.real_type), x.is_write, x.kwarg_only, x.default_value) for x in arguments]

    old, new = torch._C.parse_schema(RELEASED["schemas"][name]), surface.schemas()[name]
    count = len(old.arguments)
    assert described(new.arguments[:count]) == described(old.arguments)
    assert all(x.has_default_value() for x in new.arguments[count:])
    assert all(x.has_default_value() for x, was in zip(new.arguments, old.arguments) if was.has_default_value())
    assert [str(x.real_type) for x in new.returns] == [str(x.real_type) for x in old.returns]
