"""Compares the machine code of attention's main loops with Triton's for the same tiles. It needs no GPU.

Each warpgroup has 64 rows of a tile on both sides, so the counts are of the same work for each warp.
Triton's loops have no mask. Ours hold the masks and the code for huge scores behind branches, so they are
counted with and without those.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from figures import Measured
from inductor import TARGET
from internals import assemble
from sass import count, disassemble, loop_positions, main_loop, skippable
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from workloads import backward

import boxlift

LENGTH, WINDOW, ROWS, WARPS, STAGES = 2048, 512, 128, 8, 2
MAIN_LOOP = "HGMMA", "MUFU.EX2"
MIN_MASKED_SCORES = 16
"""A thread has at least so many scores in a step."""


@triton.jit
def triton_forward(q, k, v, out, log_sums, length, scale, HEAD: tl.constexpr, STEP: tl.constexpr):
    """The loop over the keys that need no mask. `scale` includes log2(e)."""
    first = tl.program_id(1) * length
    top = first + tl.program_id(0) * 128
    queries = q.load([top, 0])
    peak, norm = tl.full((128,), float("-inf"), tl.float32), tl.zeros((128,), tl.float32)
    total = tl.zeros((128, HEAD), tl.float32)
    for key in range(first, first + length, STEP):
        scores = tl.dot(queries, k.load([key, 0]).T)
        higher = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights, fading = tl.exp2(scores * scale - higher[:, None]), tl.exp2(peak - higher)
        peak, norm = higher, norm * fading + tl.sum(weights, 1)
        total = tl.dot(weights.to(tl.bfloat16), v.load([key, 0]), total * fading[:, None])
    out.store([top, 0], (total / norm[:, None]).to(tl.bfloat16))
    tl.store(log_sums + top + tl.arange(0, 128), peak + tl.log2(norm))


@triton.jit
def triton_backward(
    q, k, v, dout, dq, dk, dv, log_sums, deltas, length, scale, HEAD: tl.constexpr, STEP: tl.constexpr
):
    """A block keeps 128 keys, walks the queries, and adds to dQ by TMA."""
    first = tl.program_id(1) * length
    top = first + tl.program_id(0) * 128
    keys, values = k.load([top, 0]), v.load([top, 0])
    key_sums, value_sums = tl.zeros((128, HEAD), tl.float32), tl.zeros((128, HEAD), tl.float32)
    for query in range(first, first + length, STEP):
        queries, gradients, rows = q.load([query, 0]), dout.load([query, 0]), query + tl.arange(0, STEP)
        weights = tl.exp2(tl.dot(keys, queries.T) * scale - tl.load(log_sums + rows)[None, :])
        value_sums = tl.dot(weights.to(tl.bfloat16), gradients, value_sums)
        slopes = (weights * (tl.dot(values, gradients.T) - tl.load(deltas + rows)[None, :])).to(tl.bfloat16)
        key_sums = tl.dot(slopes, queries, key_sums)
        dq.atomic_add([query, 0], tl.dot(slopes.T, keys))
    dk.store([top, 0], (key_sums * scale).to(tl.bfloat16))
    dv.store([top, 0], value_sums.to(tl.bfloat16))


def triton_cubin(kernel: Any, head: int, step: int) -> bytes:
    streamed = ("k", "v") if kernel is triton_forward else ("q", "dout", "dq")
    plain = {"length": "i32", "scale": "fp32", "log_sums": "*fp32", "deltas": "*fp32"}
    constants = {"HEAD": head, "STEP": step}

    def kind(name: str) -> str:
        tile = f"{'fp32' if name == 'dq' else 'bf16'}[{step if name in streamed else ROWS}, {head}]"
        return "constexpr" if name in constants else plain.get(name, f"tensordesc<{tile}>")

    signature = {name: kind(name) for name in kernel.arg_names}
    aligned = {
        (position,): [["tt.divisibility", 16]]
        for position, name in enumerate(signature)
        if name in ("length", "log_sums", "deltas")
    }
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    return bytes(triton.compile(source, TARGET, {"num_warps": WARPS, "num_stages": STAGES}).asm["cubin"])


def in_window(_batch: Any, _head: Any, row: torch.Tensor, column: torch.Tensor) -> torch.Tensor:
    return (column <= row) & (row - column < WINDOW)


def boxlift_ptx(head: int, *, causal: bool = False, windowed: bool = False, trains: bool = False) -> str:
    """Of the last kernel that uses the tensor cores."""
    blocks = create_block_mask(in_window, None, None, LENGTH, LENGTH, "cpu").to("meta") if windowed else None

    def attend(*inputs: torch.Tensor) -> Any:
        if windowed:
            result = flex_attention(*inputs, block_mask=blocks)
        else:
            result = functional.scaled_dot_product_attention(*inputs, is_causal=causal)
        return backward(result) if trains else result

    inputs = (torch.empty(8, 16, LENGTH, head, dtype=torch.bfloat16, device="meta") for _ in "qkv")
    log = boxlift.explain(attend, *(each.requires_grad_(trains) for each in inputs))
    assert not log.fallbacks, log.fallbacks
    return [launch.ptx for launch in log.launches if "wgmma" in launch.ptx][-1]


def overlapped_share(loop: list[str]) -> float:
    """The share of the loop's exponentials that it issues while one of its own wgmmas is in flight."""
    in_flight, overlapped = 0, []
    # The first round finds out what is in flight at the top of the loop.
    for text in loop * 2:
        if "HGMMA" in text:
            in_flight += "gsb0" in text
        elif wait := re.search(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)", text):
            in_flight = min(in_flight, int(wait[1], 16))
        elif "MUFU.EX2" in text:
            overlapped.append(in_flight > 0)
    second_round = overlapped[len(overlapped) // 2 :]
    return sum(second_round) / len(second_round)


def unmasked_step(instructions: list[str], labels: dict[str, int]) -> list[str]:
    """The loop without the stretches that a branch skips: those for masks, and those for huge scores."""
    loop, skipped = loop_positions(instructions, labels, *MAIN_LOOP), set[int]()
    for stretch in skippable(instructions, labels):
        texts = instructions[stretch.start : stretch.stop]
        is_rare = count(texts, r"\b(ISETP|F?SEL|FADD)\b") >= MIN_MASKED_SCORES
        if is_rare and not count(texts, "HGMMA|MUFU|ST[SG]"):
            skipped.update(stretch)
    return [instructions[position] for position in loop if position not in skipped]


def summary(cubin: bytes) -> dict[str, float]:
    instructions, labels = disassemble(cubin)
    loop = main_loop(instructions, labels, *MAIN_LOOP)
    return {
        "instructions": len(unmasked_step(instructions, labels)),
        "masked_instructions": len(loop),
        "hgmma": count(loop, "HGMMA"),
        "exponentials": count(loop, r"MUFU\.EX2"),
        "overlapped": overlapped_share(loop),
        "local_accesses": count(instructions, r"\b(LDL|STL)\b"),
    }


CASES: dict[str, tuple[Callable[[], str], Callable[[], bytes]]] = {
    "forward_128": (lambda: boxlift_ptx(128), lambda: triton_cubin(triton_forward, 128, 128)),
    "causal_128": (lambda: boxlift_ptx(128, causal=True), lambda: triton_cubin(triton_forward, 128, 128)),
    "flex_window_128": (
        lambda: boxlift_ptx(128, windowed=True),
        lambda: triton_cubin(triton_forward, 128, 128),
    ),
    "forward_64": (lambda: boxlift_ptx(64), lambda: triton_cubin(triton_forward, 64, 128)),
    "backward_128": (lambda: boxlift_ptx(128, trains=True), lambda: triton_cubin(triton_backward, 128, 64)),
    "flex_backward_128": (
        lambda: boxlift_ptx(128, windowed=True, trains=True),
        lambda: triton_cubin(triton_backward, 128, 64),
    ),
    "backward_64": (lambda: boxlift_ptx(64, trains=True), lambda: triton_cubin(triton_backward, 64, 128)),
}


def measure() -> Measured:
    measured: Measured = {}
    for case, (ours, theirs) in CASES.items():
        assembled = assemble(ours())
        row = summary(assembled.cubin) | {"serialized": assembled.report.count("serialized")}
        row |= {f"triton_{name}": value for name, value in summary(theirs()).items() if "masked" not in name}
        for name, value in row.items():
            measured.setdefault(name, {})[case] = value
    return measured
