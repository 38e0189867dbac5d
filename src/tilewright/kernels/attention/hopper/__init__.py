"""Attention's forward pass in Gluon, for Hopper. The portable kernel is its definition, and takes what it refuses."""
