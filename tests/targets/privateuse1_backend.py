"""Serves a mock vendor's device. It is a script, since a process cannot undo the naming of PrivateUse1."""

from functools import partial
from types import SimpleNamespace

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import tilewright as tw
from tilewright.compiler import driver
from tilewright.compiler.interpreter.run import interpret
from tilewright.runtime import device, native

_setup_privateuseone_for_python_backend("gcu")
hosts, grids, vendors_calls = {}, [], []


def on_device(host):
    """The vendor's tensor over the same memory."""
    hosts[host.data_ptr()] = host
    x = torch._C._acc.create_empty_tensor(host.shape, host.dtype)
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), x.device, host.nbytes)
    set_storage = torch.ops.aten.set_.source_Storage_storage_offset
    return set_storage._op_dk(torch.DispatchKey.CPU, x, storage, 0, host.shape, host.stride())


def empty_strided(shape, strides, dtype=None, **_):
    return on_device(torch.empty_strided(shape, strides, dtype=dtype))


def vendors_neg(x):
    vendors_calls.append(x.dtype)
    return x


def launch(variant, grid, words):
    grids.append(grid)
    interpret(variant, grid, words)


library = torch.library.Library("aten", "IMPL")
library.impl("empty_strided", empty_strided, "PrivateUse1")
library.impl("neg", vendors_neg, "PrivateUse1")
# The interpreter stands in for the vendor's Triton.
driver.driver = SimpleNamespace(
    active=SimpleNamespace(
        get_current_target=lambda: SimpleNamespace(backend="gcu", arch="gcu300", warp_size=1),
        utils=SimpleNamespace(get_device_properties=lambda index: {"multiprocessor_count": 2}),
    )
)
device.Device._load = lambda self, variant: native.load().python_launcher(partial(launch, variant))

values = torch.randn(100_000)
x, wide = on_device(values), on_device(values.double())
with tw.enabled("all"):
    result = x.neg()
    wide.neg()
x.neg()

target, report = device.device_for("gcu", 0).target, tw.report()
assert (target.name, target.dispatch_key) == ("enflame", torch._C._dispatch_key_for_device("gcu")), target
assert result.device.type == "gcu" and torch.equal(hosts[result.data_ptr()], -values)
assert grids == [(12, 1, 1)], grids
assert report.ran == {"neg": 1} and report.reasons == {"neg": {"enflame has no float64": 1}}, report
assert vendors_calls == [torch.float64, torch.float32], vendors_calls
