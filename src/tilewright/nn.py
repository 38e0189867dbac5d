"""Fused layers and attention, with their gradients."""
