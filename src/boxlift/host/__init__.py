"""Runs an MLIR program's host code: the JIT, and the runtime library that it calls."""

from boxlift.host.platforms import Platform, open_platform
from boxlift.host.running import run_module

__all__ = ["Platform", "open_platform", "run_module"]
