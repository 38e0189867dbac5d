"""The template for sliding windows: pooling, resampling and padding, forward and backward.

Each result combines some elements of one plane of the source, which are its taps. A backward pass is such an operator
too, from the gradient of the output to that of the input, so nothing is scattered and there are no atomics.

Taps are separable. Along each axis an operator maps a result's coordinate to positions and weights, and a tap is one
choice along every axis. `kernel` computes that map at run time. Where it repeats with a short period, `stencil` has it
as constants instead.
"""
