"""Runs Triton and Gluon kernels on the emulator. Triton itself is imported only when that is asked for."""

from boxlift.triton.session import Launch, on_emulator

__all__ = ["Launch", "on_emulator"]
