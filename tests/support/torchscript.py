"""TorchScript's tracer and files. Torch 2.16 still has them, but no longer under their public names."""

from torch.jit._serialization import load as load
from torch.jit._serialization import save as save
from torch.jit._trace import trace as trace
