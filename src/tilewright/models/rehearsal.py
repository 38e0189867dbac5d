"""Dry runs of a model that together show every call it can make, at any batch size and length.

A run is traced at sizes that divide none of the model's own, so each size in its calls tells which it came from.
Python takes other paths for a single sequence, for few rows and past a sliding window, so each of those has a run.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, pairwise, product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tilewright.aot import ahead, dry_run
from tilewright.aot.meta_values import MetaValues
from tilewright.aot.resizing import Axis, ladder
from tilewright.compat import hook_tables, tree_leaves
from tilewright.core import Policy
from tilewright.models.patch.bnb_layers import is_bnb_layer, weight_on_meta
from tilewright.operators.projections import FEW_ROWS
from tilewright.runtime.formats.workload import Call
from tilewright.runtime.switch import assuming
from tilewright.runtime.workers import Recipient, Task
from tilewright.targets import Target

Inputs = Callable[[int, int], Any]  # of a batch size and a length

_LENGTH_OFFSETS = (0, 1, -1)  # a cache grows by a token, and labels are shifted by one
_TYPICAL_BATCH, _TYPICAL_LENGTH = 12, 280
_LARGE_BATCH, _LARGE_LENGTH = 64, 2048
_RESERVED_POSITIONS = 2  # RoBERTa's `max_position_embeddings` counts two that no token can have
# After any processor but its own, the sampler reads float32 logits.
_GREEDY: dict[str, Any] = {"do_sample": False, "logits_processor": [lambda ids, scores: scores]}
_SAMPLING = {"do_sample": True, "temperature": 0.7, "top_p": 0.9}


class Run(NamedTuple):
    batch: Axis
    length: Axis
    padded: bool
    training: bool
    packed: bool = False


def runs_of(model: Any, training: bool, max_batch: int, max_length: int) -> Iterator[Run]:
    """The most usual come first."""
    config = model.config.get_text_config() if hasattr(model, "main_input_name") else None
    window = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)
    longest = min(getattr(config, "max_position_embeddings", None) or max_length, max_length)
    sizes = {size for x in chain(model.parameters(), model.buffers()) for size in x.shape} - {0}
    edges = [1, *([window] if isinstance(window, int) and 1 < window < longest else []), longest + 1]
    lengths = [_axes(low, high - 1, _TYPICAL_LENGTH, _LENGTH_OFFSETS, sizes) for low, high in pairwise(edges)]
    batches = [(2, max_batch), (1, 1)] if training else [(2, FEW_ROWS), (1, 1), (FEW_ROWS + 1, max_batch)]
    for length, (low, high), padded in product(chain(*lengths), batches, [True, False]):
        neighbours = {length.traced + offset for offset in _LENGTH_OFFSETS}
        for batch in _axes(low, high, _TYPICAL_BATCH, (0,), sizes | neighbours):
            yield Run(batch, length, padded, training)
            if training and config and not padded and length.traced > 1:
                yield Run(batch, length, padded, training, packed=True)
    if training:  # a loss of many chunks sums its gradient in another way
        large_length = min(max(longest - _RESERVED_POSITIONS, 1), _LARGE_LENGTH)
        yield Run(Axis(_LARGE_BATCH, []), Axis(large_length, []), True, training)


def _axes(low: int, high: int, near: int, offsets: tuple[int, ...], taken: set[int]) -> list[Axis]:
    """One axis for the whole range, or if no prime in it divides none of `taken`, a fixed one for each size."""

    def is_distinctive(size: int) -> bool:
        is_prime = size > 7 and all([size % divisor for divisor in range(2, int(size**0.5) + 1)])
        return is_prime and all([other % (size + offset) for other in taken for offset in offsets])

    # Two tokens are generated, which must not pass `high`.
    nearest_first = sorted(range(low, min(high - 1, low + 4 * near)), key=lambda size: abs(size - near))
    traced = next(filter(is_distinctive, nearest_first), None)
    values = ladder(low, high)
    return [Axis(size, [size]) for size in values] if traced is None else [Axis(traced, values, offsets)]


@torch.inference_mode(False)
def meta_twin(model: nn.Module) -> nn.Module:
    """A copy with no values. It has hooks where the model does, since they change its path, but they do nothing."""
    copies: dict[int, Any] = {id(x): dry_run.on_meta(x) for x in model.buffers()}
    copies |= {id(x): nn.Parameter(dry_run.on_meta(x), x.requires_grad) for x in model.parameters()}
    quantised: list[Any] = [x.weight for x in model.modules() if is_bnb_layer(x)]
    for weight in [x for x in quantised if getattr(x, "quant_state", None)]:
        copied = copies[id(weight)] = weight_on_meta(weight, dry_run.on_meta)
        copies[id(weight.quant_state)] = copied.quant_state
    submodules = set(map(id, model.modules()))
    for table in chain.from_iterable(map(hook_tables, model.modules())):  # a hook's object may not be copyable
        copies |= {id(hook): _do_nothing for hook in table.values() if not (_is_stock(hook) or id(hook) in submodules)}
    with _CopiesToMeta():
        twin = copy.deepcopy(model, copies)
        for module, copied in zip(model.modules(), twin.modules()):
            for table in hook_tables(copied):  # since Python 3.14, `deepcopy` does not look a function up in its memo
                table.update({key: _do_nothing for key, hook in table.items() if not _is_stock(hook)})
            # Functions are not copied, so one such as `torch.compile(model.forward)` would run the real model.
            if inspect.isfunction(forward := vars(module).get("forward")) and copied.forward is forward:
                if not _is_bound(method := inspect.unwrap(forward, stop=_is_bound)):
                    raise TypeError(
                        f"a {type(module).__name__}'s forward was replaced by a function that cannot be copied"
                    )
                copied.forward = copy.deepcopy(method, copies)
    return twin


def _is_bound(function: Any) -> bool:
    return hasattr(function, "__self__")


class _CopiesToMeta(TorchFunctionMode):
    """Makes `deepcopy` give meta tensors for those in plain attributes that are on a GPU or in an autograd graph."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and not (args[0].is_cpu and args[0].is_leaf):
            return dry_run.on_meta(args[0])
        return function(*args, **kwargs or {})


def _is_stock(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).partition(".")[0] in ("torch", "transformers", "peft")


def _do_nothing(*args: Any) -> None:
    pass


@torch.inference_mode(False)
def trace(
    twin: Any,
    run: Run,
    target: Target,
    policy: Policy,
    inputs: Inputs | None = None,
    generate: Mapping[str, Any] | None = None,
    every_loop: bool = False,
) -> list[Call]:
    """Returns the run's distinct calls of operators that we serve.

    every_loop: a model that replays its decode steps also runs them eagerly, as beams and hand-written loops do.
    """
    batch, length = run.batch.traced, run.length.traced

    def step() -> None:
        given = inputs(batch, length) if inputs else _tokens(batch, length, run.padded)
        args = () if isinstance(given, Mapping) else given if isinstance(given, tuple) else (given,)
        kwargs = dict(given) if isinstance(given, Mapping) else {}
        generates = hasattr(twin, "can_generate") and twin.can_generate()
        if run.training:
            if generates and not inputs:
                kwargs |= {"labels": kwargs["input_ids"], "use_cache": False}
                if run.packed and "position_ids" in inspect.signature(twin.forward).parameters:
                    kwargs |= {"attention_mask": None, "position_ids": torch.arange(length)[None] % (length - 1)}
            _train(twin, args, kwargs)
        elif generates:
            options = dict(generate or (_SAMPLING if run.padded else _GREEDY))
            options["max_length"] = None
            # Returning the cache makes a replay add its page of tokens to it.
            twin.generate(*args, **kwargs, **options | {"max_new_tokens": 3, "return_dict_in_generate": True})
            if every_loop and "generate" in vars(twin):
                type(twin).generate(twin, *args, **kwargs, **options | {"max_new_tokens": 2})
        else:
            twin(*args, **kwargs)

    twin.train(run.training)
    with assuming(policy.mode, policy.batch_invariant, target), MetaValues():
        calls = dry_run.calls_of(step, target, policy)
    # Where PyTorch's kernel sorts the long rows of top-p sampling, it first copies them with ours.
    sorts = [call for call in calls if call.op.startswith("sort")]
    sorted_rows = [call.args[0] for call in sorts if dry_run.plan(call, target).declined]
    calls += [Call("copy_", (x, x._replace(slot=1), False), policy) for x in sorted_rows]
    return [call for call in dict.fromkeys(calls) if dry_run.op_named(call.op)]


def _tokens(batch: int, length: int, padded: bool) -> dict[str, Tensor]:
    ids = torch.ones(batch, length, dtype=torch.int64)
    mask = ids.clone()
    mask[0, 0] = not padded or length == 1
    return {"input_ids": ids, "attention_mask": mask}


def _train(twin: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    with torch.enable_grad():
        output = twin(*args, **kwargs)
        loss = getattr(output, "loss", None)
        results = [
            x for x in tree_leaves(output if loss is None else loss) if isinstance(x, Tensor) and x.requires_grad
        ]
        torch.autograd.backward(results, [torch.ones_like(x) for x in results])
    twin.zero_grad()


def surveys(calls: list[Call], run: Run, recipient: Recipient, priority: int) -> Iterator[Task]:
    """The traced sizes come first, since a first request is likely to need most of their binaries."""
    axes = [axis for axis in (run.batch, run.length) if axis.offsets]
    for call in calls:
        yield ahead.survey_task(call, [], recipient, priority)
        if axes:
            yield ahead.survey_task(call, axes, recipient, priority + 1)
