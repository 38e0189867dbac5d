"""The types that planners and their consumers share."""

from tilewright.core.layout import cdiv
from tilewright.core.op import REGISTRY, Op, op
from tilewright.core.plan import Bound, Descriptor, Drawn, Launch, Multiple, Plan, Scalar
from tilewright.core.planner import Decline, Planner
from tilewright.core.policy import InapplicableConstraint, Policy
from tilewright.core.sizes import are_multiples
from tilewright.core.spec import Number, Spec
