"""The rules that hold on a GPU and on the host alike."""

from boxlift.lowering.export import arithmetic, control, low_level, maths, memory, vectors

RULES = arithmetic.RULES | control.RULES | low_level.RULES | maths.RULES | memory.RULES | vectors.RULES
