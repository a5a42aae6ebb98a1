"""Whole models, forward and backward."""

import copy
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.against_eager import check, compile_with_boxlift, run_against_eager
from support.against_eager import random_tensor as rand
from support.sweeps import wide
from torch import nn

import boxlift
from boxlift.pytorch.graph import partition
from boxlift.pytorch.runtime import schedule

STAY_WHOLE = ("mm", "convolution", "attention")


class ResidualNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU())
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8))
        self.head = nn.Sequential(
            nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)
        )

    def forward(self, x):
        x = self.stem(x)
        return self.head(x + self.block(x))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0, activation="gelu", batch_first=True)
        self.layers, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(32, 4)

    def forward(self, x):
        return self.head(self.layers(x).mean(1))


def train_beside_eager(model, batches, device):
    model = model.to(device)
    twin = copy.deepcopy(model)
    compiled = compile_with_boxlift(lambda x, y: F.cross_entropy(model(x), y))
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9) for each in (model, twin)]
    with boxlift.record() as log, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for x in batches:
            x, y = x.to(device), torch.randint(4, (len(x),), device=device)
            losses = compiled(x, y), F.cross_entropy(twin(x), y)
            for loss, optimizer in zip(losses, optimizers, strict=True):
                optimizer.zero_grad()
                loss.backward()
            torch.testing.assert_close(*losses)
            torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, twin)))
            for optimizer in optimizers:
                optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert not {f.op for f in log.fallbacks if not any(name in f.op for name in STAY_WHOLE)}
    assert {launch.name for launch in log.launches} == {"pointwise", "reduction"}


def test_transformer_encoder(device):
    train_beside_eager(Encoder(), [rand(4, 10, 32) for _ in range(3)], device)


def test_channels_last_residual_net_with_a_changing_batch(device):
    batches = [rand(n, 3, 8, 8).contiguous(memory_format=torch.channels_last) for n in (4, 6, 5)]
    train_beside_eager(ResidualNet().to(memory_format=torch.channels_last), batches, device)


def test_autocast(device):
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 8), nn.Softmax(-1))
    model, x = model.to(device), rand(6, 16).to(device)

    def gradients(function):
        with torch.autocast(device, torch.bfloat16):
            out = function(x)
        return out, torch.autograd.grad(out.float().square().sum(), list(model.parameters()))

    torch.testing.assert_close(gradients(compile_with_boxlift(model)), gradients(model), rtol=0.03, atol=0.01)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode, device):
    model, x = ResidualNet().eval().to(device), rand(2, 3, 8, 8).to(device)
    with mode(), boxlift.record() as log:
        found = compile_with_boxlift(model)(x)
        torch.testing.assert_close(found, model(x))
    assert log.launches
    assert not found.requires_grad


def test_graph_break_mutation_and_aliases(device):
    def function(x, w):
        x.mul_(w)
        torch._dynamo.graph_break()
        y = x.tanh()
        return y, y.t(), x[1]

    def run(function):
        torch.manual_seed(1)
        leaf, w = (rand(4, 8).to(device).requires_grad_() for _ in range(2))
        outputs = function(x := leaf * 1, w)
        assert outputs[1].data_ptr() == outputs[0].data_ptr()
        assert outputs[2].data_ptr() == x[1].data_ptr()
        return outputs, x, torch.autograd.grad(sum(out.sum() for out in outputs), (leaf, w))

    torch.compiler.reset()
    torch.testing.assert_close(run(torch.compile(function, backend="boxlift")), run(function))


def test_random_numbers_can_be_left_to_pytorch(device):
    def function(x):
        return F.dropout(x + 1, 0.5) * 2

    x = rand(64).to(device)
    compiled = compile_with_boxlift(function, fallback_random=True)
    torch.manual_seed(3)
    with boxlift.record() as log:
        found = compiled(x)
    torch.manual_seed(3)
    assert torch.equal(found, function(x))
    assert len(log.fallbacks) == 1


def results_and_gradients(function, x):
    result = function(x := x.detach().requires_grad_())
    return result, torch.autograd.grad(result, x, result.detach() + 1)


@pytest.mark.parametrize(
    ("mode", "rank"),
    [
        *product(["nearest", "nearest-exact"], [1, 2, 3]),
        ("linear", 1),
        ("bilinear", 2),
        ("bicubic", 2),
        ("trilinear", 3),
    ],
)
def test_resizing_stays_whole(mode, rank):
    def function(x):
        return F.interpolate(x, scale_factor=1.5, mode=mode)

    compiled = compile_with_boxlift(function, dynamic=True)
    x = rand(2, *[5] * rank, 4).movedim(-1, 1)
    with boxlift.record() as log:
        found = results_and_gradients(compiled, x)
    torch.testing.assert_close(found, results_and_gradients(function, x), rtol=0, atol=0, check_stride=True)
    assert ["upsample" in fallback.op for fallback in log.fallbacks] == [True, True]
    assert not log.launches


@pytest.mark.parametrize(
    ("mode", "size", "settings", "is_channels_last", "dynamic"),
    [
        ("nearest", (5, 8), {"scale_factor": 2}, False, False),
        wide("nearest", (5, 8), {"scale_factor": 2.0}, True, True, id="channels last"),
        wide("nearest", (7,), {"scale_factor": 3.0}, False, True, id="1d"),
        wide("nearest-exact", (5, 6), {"size": (15, 6)}, True, False, id="size"),
        wide("nearest-exact", (2, 3, 5), {"scale_factor": (1, 2, 2)}, True, False, id="3d"),
        wide("nearest", (2, 3, 5), {"scale_factor": 2}, True, False, id="nearest 3d"),
    ],
)
def test_nearest_resizing_by_whole_factors_fuses(mode, size, settings, is_channels_last, dynamic):
    def function(x):
        return F.interpolate(x, mode=mode, **settings)

    x = torch.randint(-8, 8, (2, *size, 4)).float().movedim(-1, 1)
    x = x if is_channels_last else x.contiguous()
    with boxlift.record() as log:
        found = results_and_gradients(compile_with_boxlift(function, dynamic=dynamic), x)
    torch.testing.assert_close(found, results_and_gradients(function, x), rtol=0, atol=0, check_stride=True)
    assert len(log.launches) == 2 and not log.fallbacks


def test_antialiased_resizing_under_dynamic_shapes():
    def function(x):
        return F.interpolate(x, size=3, mode="bicubic", antialias=True)

    x = rand(2, 7, 5, 4).movedim(-1, 1)
    found = results_and_gradients(compile_with_boxlift(function, dynamic=True), x)
    torch.testing.assert_close(found, results_and_gradients(function, x), check_stride=True)


def test_losses_and_norms_leave_nothing_to_pytorch_under_dynamic_shapes(device):
    def function(x):
        y = F.group_norm(x, 2)
        return F.mse_loss(y, x * 2) + F.pairwise_distance(x, y).mean() + torch.dist(x, y, 1)

    x = rand(3, 4, 5).to(device)
    with boxlift.record() as log:
        found = results_and_gradients(compile_with_boxlift(function, dynamic=True), x)
    torch.testing.assert_close(found, results_and_gradients(function, x), rtol=1e-4, atol=1e-4)
    assert not log.fallbacks


watched = []


@torch.library.custom_op("boxlift_tests::count_survivors", mutates_args=())
def count_survivors(x: torch.Tensor) -> torch.Tensor:
    survivors = sum(reference() is not None for reference in watched)
    watched.append(weakref.ref(x))
    return torch.full_like(x, survivors)


count_survivors.register_fake(torch.empty_like)


def test_intermediates_are_freed_after_their_last_use():
    def function(x):
        for _ in range(4):
            x = count_survivors(x + 1)
        return x

    assert not compile_with_boxlift(function)(rand(8)).any()
    assert len(watched) == 4


@pytest.mark.parametrize("stage", ["launcher_for", "rule_for"])
def test_internal_failure_costs_only_its_own_kernel(stage, monkeypatch):
    def is_reduction(subject):
        return "sum" in subject.name if stage == "rule_for" else subject.kernel.name == "reduction"

    owner = partition if stage == "rule_for" else schedule
    real = getattr(owner, stage)
    monkeypatch.setattr(
        owner, stage, lambda first, *rest: 1 / 0 if is_reduction(first) else real(first, *rest)
    )

    def function(x, y):
        scaled = x.t() * 2
        y.add_(scaled[1:].sum(0))
        return scaled - 1, x + 3

    inputs = rand(8, 8, dtype=torch.int32), rand(8, dtype=torch.int64)
    with pytest.warns(RuntimeWarning, match="could not compile.*ZeroDivisionError.*aten.sum") as caught:
        log = check(function, *inputs, fallbacks=["aten.sum.dim_IntList"])
    assert len(caught) == 1
    assert {launch.name for launch in log.launches} == {"pointwise"}


def test_everything_failing_still_gives_the_result(monkeypatch):
    monkeypatch.setattr(schedule, "launcher_for", lambda *_: 1 / 0)

    def function(x, y):
        return x.mul_(y.t())[1:].softmax(1), y + 1

    compiled = compile_with_boxlift(function, dynamic=True)
    with pytest.warns(RuntimeWarning, match="could not compile") as caught:
        for size in 4, 6:
            log = run_against_eager(compiled, function, [rand(size, 8), rand(8, size)], "cpu", exact=False)
    assert not log.launches
    assert len(caught) == 1


def test_threads_share_a_compiled_function(device):
    compiled = compile_with_boxlift(lambda x: (x.t() * 2).softmax(1), dynamic=True)
    inputs = [rand(8 + 4 * i, 20 + i).to(device) for i in range(6)]
    compiled(inputs[0])
    start = threading.Barrier(len(inputs))

    def work(x):
        start.wait()
        return [compiled(x) for _ in range(5)]

    with ThreadPoolExecutor(len(inputs)) as pool:
        for x, results in zip(inputs, pool.map(work, inputs), strict=True):
            torch.testing.assert_close(results, [(x.t() * 2).softmax(1)] * 5)


def test_two_ranks_train_with_ddp_fsdp2_and_tensor_parallelism_and_share_one_cache(tmp_path):
    script = Path(__file__).parents[1] / "support/two_ranks.py"
    environment = os.environ | {"BOXLIFT_CACHE_DIR": str(tmp_path / "cache"), "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([sys.executable, script, str(rank), tmp_path / "meeting"], env=environment)
        for rank in range(2)
    ]
    try:
        assert [rank.wait(timeout=240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert {file.suffix for file in (tmp_path / "cache").iterdir()} == {".kernel"}


@pytest.mark.gpu
def test_each_tensor_uses_its_own_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    a, b = rand(64, 64).to("cuda:0"), rand(64, 64).to("cuda:1")
    found = compile_with_boxlift(lambda a, b: (a.t() + a, b.t() + b))(a, b)
    torch.testing.assert_close(found, (a.t() + a, b.t() + b))


def test_a_detached_result_leaves_the_views_of_its_source_differentiable():
    def function(x):
        y = x * 2
        return y.detach(), y.unfold(0, 2, 2).permute(1, 0), y.unfold(0, 2, 2)

    x = torch.arange(5.0, requires_grad=True)
    detached, permuted, unfolded = torch.compile(function, backend="boxlift")(x)
    (permuted.sum() + unfolded.sum()).backward()
    assert not detached.requires_grad and x.grad.tolist() == [4, 4, 4, 4, 0]
