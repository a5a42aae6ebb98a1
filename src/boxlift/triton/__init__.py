"""Writes launches out as Triton source, and runs Triton and Gluon kernels on the emulator.

Triton itself is imported only when a kernel is to run.
"""

from boxlift.triton.exporting import export
from boxlift.triton.session import Launch, on_emulator

__all__ = ["Launch", "export", "on_emulator"]
