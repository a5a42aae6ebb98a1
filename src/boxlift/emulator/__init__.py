"""Parses and runs PTX on the CPU; counts; checks. It sees PTX text and parameter bytes, never our IR."""

from boxlift.emulator.api import Result, emulate
from boxlift.emulator.counters import Counters
from boxlift.emulator.launching import launch
from boxlift.emulator.map_format import encode_map
from boxlift.emulator.module import Module, load_module

__all__ = ["Counters", "Module", "Result", "emulate", "encode_map", "launch", "load_module"]
