"""The state of a running grid, and the scheduling of its threads."""
