"""The nouns that planners and their consumers share."""

from tilewright.core.op import REGISTRY, Op, op
from tilewright.core.plan import Bound, Launch, Multiple, Plan, Scalar
from tilewright.core.planner import Decline, Planner
from tilewright.core.policy import Policy
from tilewright.core.spec import Number, Spec

__all__ = [
    "REGISTRY",
    "Bound",
    "Decline",
    "Launch",
    "Multiple",
    "Number",
    "Op",
    "Plan",
    "Planner",
    "Policy",
    "Scalar",
    "Spec",
    "op",
]
