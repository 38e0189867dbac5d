"""Each private name of PyTorch does what we use it for, and no other module names one."""

import ast
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import torchscript
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import checkpoint, set_checkpoint_debug_enabled, set_checkpoint_early_stop

from tilewright import compat

pytestmark = pytest.mark.quick
aten = torch.ops.aten
SOURCE = Path(compat.__file__).parent
PRIVATE_ATTRIBUTES = {"_schema", "_op_dk", "_opname", "_overloadpacket", "_cdata", "_version", "_backward_hooks"}


def is_private(name):
    """ATen's operators, such as `_softmax`, are part of its interface."""
    return name.startswith("_") and not name.endswith("__") and not hasattr(aten, name)


def private_names(source):
    nodes, from_torch = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            if path.partition(".")[0] == "torch":
                from_torch[alias.asname or alias.name.partition(".")[0]] = path
                if any(map(is_private, path.split("."))):
                    yield path
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = ast.unparse(node.value)
            if owner.partition(".")[0] in from_torch or (node.attr in PRIVATE_ATTRIBUTES and owner != "self"):
                yield ast.unparse(node)


def test_no_other_module_uses_a_private_name():
    files = {str(path.relative_to(SOURCE)): path for path in SOURCE.rglob("*.py") if path.name != "compat.py"}
    found = {name: list(private_names(path.read_text())) for name, path in files.items()}
    assert {name: used for name, used in found.items() if used} == {}


@pytest.mark.parametrize(
    ("source", "private"),
    [
        ("import torch; torch._C.Graph", True),
        ("import torch._dynamo", True),
        ("from torch.utils._pytree import tree_map", True),
        ("from torch import _library", True),
        ("from torch.autograd import forward_ad as ad; ad._current_level", True),
        ("op._schema", True),
        ("import torch; torch.ops.aten._softmax, torch.__version__, self._version", False),
    ],
)
def test_the_scan_finds_what_it_should(source, private):
    assert bool(list(private_names(source))) == private


def test_every_name_has_a_test():
    tests = Path(__file__).read_text()
    ours = [name for name in vars(compat) if not name.startswith("_")]
    imported = {
        "annotations",
        "Any",
        "Callable",
        "Iterator",
        "TypeVar",
        "contextmanager",
        "eval_frame",
        "forward_ad",
        "operator",
        "torch",
    }
    assert [name for name in ours if name not in imported and f"compat.{name}" not in tests] == []


def test_operators_and_their_schemas():
    assert isinstance(aten.add, compat.OpOverloadPacket) and isinstance(aten.add.Tensor, compat.OpOverload)
    assert [x.name for x in compat.schema_of(aten.add.Tensor).arguments] == ["self", "other", "alpha"]
    assert compat.parse_schema("f(Tensor(a!) x) -> ()").arguments[0].is_write
    assert {"add.Tensor", "silu"} <= set(compat.aten_overload_names())


def test_the_dispatchers_kernels():
    assert compat.dispatch_key_for_device("cuda") == "CUDA"
    assert compat.has_any_kernel("aten::add.Tensor") and not compat.has_any_kernel("aten::add.int")
    assert compat.has_kernel_for_key("aten::mm", "CPU") and not compat.has_kernel_for_key("aten::matmul", "CPU")
    x = torch.ones(2, requires_grad=True)
    assert not compat.call_at_key(aten.neg.default, torch.DispatchKey.CPU, x).requires_grad


def test_trees():
    tree = {"a": [1, "b"], "c": (2,)}
    assert compat.tree_leaves(tree) == [1, "b", 2]
    assert compat.tree_map(lambda x: x * 2, tree) == {"a": [2, "bb"], "c": (4,)}
    assert compat.tree_map_only(int, lambda x: x * 2, tree) == {"a": [2, "b"], "c": (4,)}


def test_a_dispatch_mode_sees_overloads():
    class Naming(compat.TorchDispatchMode):
        def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
            seen.append(overload)
            return overload(*args, **kwargs or {})

    seen, x = [], torch.ones(1)
    with Naming():
        x.neg()
    assert seen == [aten.neg.default]


def test_skipping_autograd_and_view_tracking():
    x, y = torch.ones(2, requires_grad=True), torch.ones(2)
    with compat.below_autograd():
        assert not x.neg().requires_grad
    y.add_(1)
    with compat.below_view_tracking():
        y.add_(1)
    assert compat.write_count(y) == 1


def test_autocast():
    assert not compat.is_any_autocast_enabled()
    with torch.autocast("cpu"):
        assert compat.is_any_autocast_enabled()
        with compat.disable_autocast():
            assert (torch.eye(2) @ torch.eye(2)).dtype is torch.float32


def test_torch_function_modes():
    assert not compat.is_torch_function_mode_enabled()
    with BaseTorchFunctionMode(), compat.disable_torch_function():
        assert not compat.is_torch_function_mode_enabled()
        with compat.enable_torch_function():
            assert compat.is_torch_function_mode_enabled()


class Asking(torch.nn.Module):
    def __init__(self, question):
        super().__init__()
        self.question, self.answers = question, []

    def forward(self, x):
        self.answers.append(bool(self.question()))
        return x + 1


def in_dual_level(module, x):
    with forward_ad.dual_level():
        module(x)


def in_a_fake_mode(module, x):
    with FakeTensorMode() as mode:
        module(mode.from_tensor(x))


def in_backward(module, x):
    y = x.requires_grad_() * 2
    y.register_hook(module)
    y.sum().backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("question", "run"),
    [
        (compat.is_functorch_active, lambda module, x: torch.vmap(module)(x)),
        (compat.is_jit_tracing, lambda module, x: torchscript.trace(module, x, check_trace=False)),
        (compat.is_tracing_by_dispatch, lambda module, x: make_fx(module)(x)),
        (compat.is_tracing_by_dispatch, lambda module, x: make_fx(module, pre_dispatch=True)(x)),
        (compat.is_tracing_by_dispatch, in_a_fake_mode),
        (compat.has_dispatch_modes, in_a_fake_mode),
        (compat.is_forward_ad_active, in_dual_level),
        (compat.is_transformed, lambda module, x: torch.vmap(module)(x)),
        (compat.is_transformed, lambda module, x: torchscript.trace(module, x, check_trace=False)),
        (compat.is_transformed, in_dual_level),
        (compat.current_autograd_node, in_backward),
    ],
)
def test_a_question_is_true_only_in_its_setting(question, run):
    module = Asking(question)
    module(torch.ones(2))
    run(module, torch.ones(2))
    assert module.answers == [False, True]


def test_exporting_is_told_from_compiling():
    class Branching(torch.nn.Module):
        def forward(self, x):
            return x + compat.is_exporting()

    x = torch.zeros(1)
    assert torch.compile(Branching(), backend="eager", fullgraph=True)(x).item() == 0
    for strict in (False, True):
        assert torch.export.export(Branching(), (x,), strict=strict).module()(x).item() == 1


def test_dynamo_traces_the_questions_that_our_functions_ask():
    def ask(x):
        asked = compat.is_any_autocast_enabled(), compat.is_functorch_active(), compat.is_forward_ad_active()
        return compat.tree_leaves([x + sum(asked), [x]])

    compiled = torch.compile(ask, backend="eager", fullgraph=True)
    assert compiled(torch.zeros(1))[0].item() == 0
    with torch.autocast("cpu"):
        assert compiled(torch.zeros(1))[0].item() == 1


def test_a_hidden_function_is_not_traced():
    @compat.hide_from_dynamo
    def hidden(x):
        return x + torch.compiler.is_dynamo_compiling()

    assert torch.compile(hidden, backend="eager")(torch.zeros(1)).item() == 0


def test_builtins_outlive_their_replacements(monkeypatch):
    assert compat.builtin_sdpa is F.scaled_dot_product_attention
    full = torch.full
    monkeypatch.setattr(torch, "full", None)
    assert compat.builtin_functions.full is full


def test_storages():
    x, y = torch.empty(4, device="meta"), torch.empty(4, device="meta")
    assert compat.storage_id(x) == compat.storage_id(x[1:]) != compat.storage_id(y)
    assert compat.shares_storage(x, x[1:]) and not compat.shares_storage(x, y)


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_a_modules_hooks_are_listed(kind):
    module = torch.nn.ReLU()
    getattr(module, f"register_{kind}")(print)
    assert sum(map(len, compat.hook_tables(module))) == 1


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_hooks_on_one_module_or_on_all(kind, monkeypatch):
    every_module = torch.nn.modules.module
    monkeypatch.setattr(every_module, "_global_is_full_backward_hook", None)  # registering one sets it for good
    module = torch.nn.ReLU()
    for register in (getattr(module, f"register_{kind}"), getattr(every_module, f"register_module_{kind}")):
        assert not compat.has_hooks(module)
        with register(print):
            assert compat.has_hooks(module)
            assert compat.has_global_forward_hooks() == register.__name__.startswith("register_module_forward")


def test_a_compiled_module_and_a_replaced_call_are_intercepted(monkeypatch):
    module, compiled = torch.nn.ReLU(), torch.nn.ReLU()
    compiled.compile(backend="eager")
    assert compat.is_intercepted(compiled) and not compat.is_intercepted(module)
    monkeypatch.setattr(torch.nn.Module, "__call__", print)
    assert compat.is_intercepted(module)


@pytest.mark.gpu
def test_spinning_keeps_the_stream_busy():
    torch.cuda.synchronize()
    compat.spin_gpu(10**9)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


def test_tensors_are_real_outside_the_modes():
    with torch._subclasses.FakeTensorMode(), compat.outside_modes():
        assert torch.ones(1).tolist() == [1]


def test_a_checkpointed_function_has_saved_tensor_hooks():
    seen = []
    checkpoint(lambda x: seen.append(bool(compat.saved_tensor_hooks())), torch.ones(1), use_reentrant=False)
    assert seen == [True] and not compat.saved_tensor_hooks()


def test_a_callback_runs_as_the_backward_ends():
    x, seen = torch.ones(1, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda grad: compat.after_backward(lambda: seen.append(x.grad.item())))
    y.backward()
    assert seen == [2]


def test_a_backward_says_whether_it_keeps_its_graph():
    y, seen = torch.ones(1, requires_grad=True) * 2, []
    y.register_hook(lambda grad: seen.append(compat.backward_keeps_graph()))
    y.backward(retain_graph=True)
    y.backward()
    assert seen == [True, False]


def test_a_wrapper_subclass_has_no_memory_and_sees_only_operators():
    class Wrapper(torch.Tensor):
        __torch_function__ = compat.disabled_torch_function
        __torch_dispatch__ = classmethod(lambda cls, overload, *_: torch.tensor(overload is aten.neg.default))

    x = compat.make_wrapper_subclass(Wrapper, (2, 3), (1, 2), 0, dtype=torch.half, device="cpu")
    assert x.stride() == (1, 2) and type(-x) is torch.Tensor and -x


def test_a_subclasss_torch_function_can_be_skipped():
    x = torch.ones(1).as_subclass(type("Subclass", (torch.Tensor,), {}))
    with compat.disable_subclass_torch_function():
        assert type(-x) is torch.Tensor
    assert type(-x) is type(x) and compat.builtin_linear is F.linear


def test_dynamo_inlines_a_function_that_it_does_not_start_at():
    @compat.compile_only_inlined
    def inner(x):
        return x + torch.compiler.is_dynamo_compiling()

    x = torch.zeros(1)
    assert torch.compile(inner, backend="eager")(x) == 0
    assert torch.compile(lambda x: inner(x), backend="eager", fullgraph=True)(x) == 1


def test_checkpointing_can_be_overridden():
    for override in (set_checkpoint_early_stop(False), set_checkpoint_debug_enabled(True)):
        assert not compat.has_checkpoint_overrides()
        with override:
            assert compat.has_checkpoint_overrides()


def test_a_view_names_its_base():
    x = torch.ones(2, 2)
    assert compat.view_base(x.T[0]) is x and compat.view_base(x) is None


def test_a_tensor_and_its_view_have_their_own_ids():
    x = torch.ones(2)
    assert compat.tensor_id(x) == compat.tensor_id(x.contiguous()) != compat.tensor_id(x[:])


def test_each_backward_has_its_own_id():
    x, seen = torch.ones(1, requires_grad=True), {compat.current_backward_id()}
    x.register_hook(lambda grad: seen.add(compat.current_backward_id()))
    x.exp().backward()
    x.exp().backward()
    assert len(seen) == 3


def test_a_function_can_be_applied_without_its_wrapper():
    class Doubled(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    compat.native_apply(Doubled)(x := torch.ones(1, requires_grad=True)).backward()
    assert x.grad == 2


def test_cudnn_convolves_in_tf32_by_default():
    assert compat.convolves_in_tf32()


def test_what_differs_by_release():
    x = torch.tensor(7.0, requires_grad=True)
    assert torch.autograd.grad(x.clamp(max=7), x)[0].item() == compat.CLAMP_HAS_GRADIENT_AT_BOUNDS
    strided = partial(torch.native_group_norm, torch.randn(2, 4, 6)[..., ::2], None, None, 2, 4, 3, 2, 1e-5)
    with nullcontext() if compat.GROUP_NORM_TAKES_ANY_STRIDES else pytest.raises(RuntimeError):
        strided()
