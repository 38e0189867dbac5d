"""Attention in Gluon, for Hopper. The portable kernels are its definition, and take what it refuses."""
