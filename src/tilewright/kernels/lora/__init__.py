"""The low-rank products of LoRA. They are bound by memory and by dropout's random numbers, and not by arithmetic."""

from tilewright.kernels.lora.planning import AdapterSpecs, DropoutState, Launcher, hidden_width
