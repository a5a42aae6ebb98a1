"""The built-in kernels, written in `language` from a plan."""
