"""Fused layers and attention, with their gradients."""

from tilewright.functional.attention import attention

__all__ = ["attention"]
