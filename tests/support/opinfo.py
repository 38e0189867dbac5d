"""The OpInfos that belong to the registry's operators."""

from torch.testing._internal import common_utils
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo import core

from tilewright.core import REGISTRY

# It looks for a unittest method, by a search of every loaded module that takes longer than the samples do.
common_utils.extract_test_fn = core.extract_test_fn = lambda: None

# Public functions that go by another name than the operators that they reach.
_ALSO = {
    *("linalg.vector_norm", "softmax", "log_softmax", "softmin", "layer_norm", "rms_norm", "group_norm", "nll_loss"),
    *("cross_entropy", "norm", "normalize", "__getitem__", "tile", "hstack", "vstack", "take_along_dim"),
    *("__radd__", "__rdiv__", "__rmul__", "__rpow__", "__rsub__", "true_divide", "square", "isfinite"),
    *("bfloat16", "bool", "byte", "char", "double", "float", "half", "int", "long", "short", "contiguous"),
    *("celu", "logsigmoid", "prelu", "relu6", "selu", "softsign", "tanhshrink", "entr", "xlog1py"),
    *("matmul", "__rmatmul__", "linear", "unique", "batch_norm", "instance_norm", "argwhere", "kl_div", "l1_loss"),
    *("max_pool1d", "max_pool2d", "max_pool3d", "avg_pool1d", "adaptive_avg_pool1d", "adaptive_max_pool1d"),
    *("interpolate", "upsample_nearest", "upsample_bilinear", "pad"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
}
RANDOM = {
    *("uniform", "normal", "bernoulli", "exponential", "multinomial", "dropout", "dropout2d"),
    *("randn", "rand_like", "randn_like", "randint", "randint_like"),
}
_NAMES = {op.family for op in REGISTRY.values()} | _ALSO | RANDOM

OPINFOS = [
    info
    for info in op_db
    if info.name.removeprefix("nn.functional.").removeprefix("special.") in _NAMES
    and info.variant_test_name not in ("complex", "without_cudnn", "inter-area")
]
