"""A fused computation as plain data, and how to tile it. No IR and no torch."""
