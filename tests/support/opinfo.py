"""The OpInfos that belong to the registry's operators."""

import torch

import tilewright.operators  # noqa: F401
from tilewright.core import REGISTRY

# Importing OpInfo freezes the backends' flags for the whole process.
from torch.testing._internal.common_methods_invocations import op_db  # isort: skip

torch.backends.__allow_nonbracketed_mutation_flag = True

# Public functions that go by another name than the operators that they reach.
_ALSO = {
    *(
        "__radd__",
        "__rdiv__",
        "__rmod__",
        "__rmul__",
        "__rpow__",
        "__rsub__",
        "true_divide",
        "square",
        "isfinite",
    ),
    *("bfloat16", "bool", "byte", "char", "double", "float", "half", "int", "long", "short", "contiguous"),
    *("celu", "logsigmoid", "prelu", "relu6", "selu", "softsign", "tanhshrink", "entr", "xlog1py"),
}
_NAMES = {op.family for op in REGISTRY.values()} | _ALSO

OPINFOS = [
    info for info in op_db if info.name.removeprefix("nn.functional.").removeprefix("special.") in _NAMES and info.variant_test_name != "complex"
]
