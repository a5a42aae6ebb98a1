"""The facts of the chip, each stated once, and the plain data that describes a launch on it."""
