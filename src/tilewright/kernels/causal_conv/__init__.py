"""A short causal convolution of each channel, with its bias and activation."""

from tilewright.kernels.causal_conv.planning import MAX_TAPS, ConvProblem, backward, forward, update
