"""The `torch.compile` backend: the only package that needs torch."""

from boxlift.pytorch.compiler import backend

__all__ = ["backend"]
