"""From nvgpu through NVVM and LLVM IR to PTX."""

from boxlift.lowering.pipeline import Compiled, compile_module

__all__ = ["Compiled", "compile_module"]
