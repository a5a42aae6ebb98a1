"""MLIR's dialects for Hopper on xDSL: `nvgpu`, `nvvm`, and what xDSL lacks or cannot parse of the rest."""

from boxlift.dialects.registry import op_class

__all__ = ["op_class"]
