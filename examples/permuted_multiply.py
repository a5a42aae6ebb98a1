"""Compiles a product with a permuted tensor into one TMA kernel, runs it, and shows how it was tiled."""

import torch

import boxlift

device = "cuda" if torch.cuda.is_available() else "cpu"
a = torch.randn(64, 32, 128, device=device)
b = torch.randn(32, 128, 64, device=device)

f = torch.compile(lambda a, b: torch.relu(a * b.permute(2, 0, 1) + 1), backend="boxlift")
with boxlift.record() as log:
    out = f(a, b)
print(log)

assert torch.equal(out, torch.relu(a * b.permute(2, 0, 1) + 1))
print("\nThe result equals eager PyTorch's.")
