"""A package, so that `emulator` means these tests and not the benchmark of that name."""
