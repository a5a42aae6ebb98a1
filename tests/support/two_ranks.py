"""One rank of two: its averaged gradients must be those of eager on both ranks' data."""

import copy
import sys

import torch
import torch.distributed as dist
from torch import nn

import boxlift


class Model(nn.Sequential):
    def forward(self, x):
        # Dynamo does not start compiling inside torch.nn's own frames.
        return super().forward(x).tanh()


rank, meeting_file = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", init_method=f"file://{meeting_file}", rank=rank, world_size=2)
torch.manual_seed(0)
model = Model(nn.Linear(16, 32), nn.SiLU(), nn.LayerNorm(32), nn.Linear(32, 4))
twin, data = copy.deepcopy(model), torch.randn(2, 8, 16)

with boxlift.record() as log:
    parallel = torch.compile(nn.parallel.DistributedDataParallel(model), backend="boxlift")
    parallel(data[rank]).square().mean().backward()
twin(data).square().mean().backward()

assert any(launch.name == "reduction" for launch in log.launches)
torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, twin)))
dist.destroy_process_group()
