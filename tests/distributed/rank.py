"""One of torchrun's workers: `rank.py BACKEND [slow]`. It stops at the first check that fails."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

backend, *slow = sys.argv[1:]
device = "cuda" if backend == "nccl" else "cpu"

# Nothing here has imported Tilewright yet: `tilewright run`, two processes up, has to have reached this one.
assert not torch.cuda.is_initialized()
assert (-(torch.tensor([1.0], device=device) + 1)).item() == -2
tw = sys.modules["tilewright"]
assert {"add.Tensor", "neg"} & set(tw.report().ran) == {"add.Tensor"}, tw.report()

if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group(backend, timeout=timedelta(minutes=5))

from distributed import sharded_experts, sharded_models  # noqa: E402 (they ask for the rank)

for module in (sharded_experts, sharded_models):
    for check in module.CHECKS + module.SLOW_CHECKS * len(slow):
        tw.disable()
        check()
        print(f"rank {dist.get_rank()} passed {check.__name__}\n", end="", flush=True)
tw.disable()
dist.barrier()
print(f"rank {dist.get_rank()} finished\n", end="", flush=True)
dist.destroy_process_group()
