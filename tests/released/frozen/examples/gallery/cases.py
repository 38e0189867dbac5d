"""Each op of the gallery with a PyTorch reference and example arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from gallery import access, arguments, assembly, autotuned, descriptors, nested, plain, product


class Case(NamedTuple):
    op: Any
    reference: Callable[..., Any]
    examples: tuple[Any, ...]
    keywords: dict[str, Any] = {}  # noqa: RUF012
    any_layout: bool = True


def cases(device: str | torch.device, rows: int = 37, columns: int = 48) -> dict[str, Case]:
    """`columns` must be a multiple of 8, for the descriptors."""
    randn = partial(torch.randn, device=device)
    x, y, u, v = randn(rows, columns), randn(rows, columns), randn(rows), randn(columns)
    ids, more_ids = torch.randint(0, 10, (2, rows, columns), dtype=torch.int32, device=device).unbind()
    ids, more_ids = ids.clone(), more_ids.clone()
    found = {
        "add": Case(plain.add, torch.add, (x, y)),
        "add in place": Case(plain.add_in_place, lambda x, y: x.add_(y), (x, y), any_layout=False),
        "two launches": Case(plain.largest, torch.max, (x,), any_layout=False),
        "autotuned": Case(autotuned.outer, torch.outer, (u, v)),
        "autotuned in place": Case(autotuned.double_in_place, lambda x: x.mul_(2), (x,), any_layout=False),
        "defaults": Case(arguments.affine, torch.clone, (u,)),
        "every argument": Case(
            arguments.affine, lambda x, bias, scale, negate: -(x * scale + bias), (u, u.flip(0), 0.3), {"negate": True}
        ),
        "relu": Case(arguments.activate, lambda x, kind: x.relu(), (x, "relu")),
        "sigmoid": Case(arguments.activate, lambda x, kind: x.sigmoid(), (x, "sigmoid")),
        "nested": Case(nested.hypot, torch.hypot, (x, y)),
        "strided": Case(access.transpose, torch.t, (x,)),
        "loop": Case(access.row_extremes, lambda x: tuple(x.aminmax(dim=1)), (x,)),
        "atomics": Case(access.histogram, lambda ids, bins: ids.flatten().bincount(minlength=bins).int(), (ids, 10)),
        "bool masks": Case(access.positive_among, lambda x, wanted: (x > 0) & wanted, (x, y > 0)),
        "host descriptor 1-D": Case(descriptors.negate_host_1d, torch.neg, (x.flatten(),), any_layout=False),
        "host descriptor 2-D": Case(descriptors.negate_host_2d, torch.neg, (x,), any_layout=False),
        "device descriptor 1-D": Case(descriptors.negate_device_1d, torch.neg, (x,), any_layout=False),
        "device descriptor 2-D": Case(descriptors.negate_device_2d, torch.neg, (x,), any_layout=False),
        "pure assembly": Case(assembly.xor, torch.bitwise_xor, (ids, more_ids)),
        "impure assembly": Case(assembly.sleepy_copy, torch.clone, (x,)),
        "matmul": Case(product.matmul, torch.matmul, (x.half(), randn(columns, 72).half())),
    }
    if descriptors.HAS_BLOCK_POINTERS:
        found["block pointers"] = Case(descriptors.negate_by_block_pointers, torch.neg, (x,))
    return found
