"""Matrix kernels in Triton and Gluon, which both the tests of results and the mutation tests run."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma


@triton.jit
def dot_by_pointers(a, b, c, depth, b_step, b_pitch, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows, columns, ks = tl.program_id(0) * M + tl.arange(0, M), tl.arange(0, N), tl.arange(0, K)
    total = tl.zeros((M, N), c.dtype.element_ty)
    for start in range(0, depth, K):
        k = start + ks
        left = tl.load(a + rows[:, None] * depth + k[None, :], k[None, :] < depth, 0.0)
        right = tl.load(b + k[:, None] * b_step + columns[None, :] * b_pitch, k[:, None] < depth, 0.0)
        total = tl.dot(left, right, total, out_dtype=c.dtype.element_ty)
    tl.store(c + rows[:, None] * N + columns[None, :], total)


@triton.jit
def dot_by_descriptors(a, b, c, depth):
    M: tl.constexpr = c.block_shape[0]
    N: tl.constexpr = c.block_shape[1]
    row, column = tl.program_id(0) * M, tl.program_id(1) * N
    total = tl.zeros((M, N), tl.float32)
    for k in range(0, depth, a.block_shape[1]):
        total = tl.dot(a.load([row, k]), b.load([k, column]), total)
    c.store([row, column], total.to(c.dtype))


@triton.jit
def dot_specialized(a, b, c, size, depth):
    """Triton gives the loads, and each half of the tile, warps of their own."""
    left = tl.make_tensor_descriptor(a, [size, depth], [depth, 1], [128, 64])
    right = tl.make_tensor_descriptor(b, [size, depth], [depth, 1], [128, 64])
    result = tl.make_tensor_descriptor(c, [size, size], [size, 1], [128, 128])
    row, column = tl.program_id(0) * 128, tl.program_id(1) * 128
    total = tl.zeros((128, 128), tl.float32)
    for k in tl.range(0, depth, 64, warp_specialize=True):
        total = tl.dot(left.load([row, k]), right.load([column, k]).T, total)
    result.store([row, column], total.to(tl.float16))


@triton.jit
def dot_from_registers(a, b, c, depth):
    lanes = tl.arange(0, 64)
    total = tl.zeros((64, 64), tl.float32)
    for k in range(0, depth, 64):
        left = tl.load(a + lanes[:, None] * depth + k + lanes[None, :]).to(tl.float16)
        total = tl.dot(left, tl.load(b + (k + lanes[:, None]) * 64 + lanes[None, :]), total)
    tl.store(c + lanes[:, None] * 64 + lanes[None, :], total)


@triton.jit
def attend(q, k, v, out, length, M: tl.constexpr, N: tl.constexpr, D: tl.constexpr):
    """Causal attention. Each head gets descriptors of its own, which are built on the device."""
    head, first = tl.program_id(1) * length * D, tl.program_id(0) * M
    keys = tl.make_tensor_descriptor(k + head, [length, D], [D, 1], [N, D])
    values = tl.make_tensor_descriptor(v + head, [length, D], [D, 1], [N, D])
    rows = first + tl.arange(0, M)
    at = head + rows[:, None] * D + tl.arange(0, D)[None, :]
    queries = tl.load(q + at, rows[:, None] < length)
    peak, mass = tl.full((M,), -1e30, tl.float32), tl.zeros((M,), tl.float32)
    total = tl.zeros((M, D), tl.float32)
    for start in range(0, first + M, N):
        scores = tl.dot(queries, keys.load([start, 0]).T) * D**-0.5
        scores = tl.where(start + tl.arange(0, N)[None, :] <= rows[:, None], scores, -1e30)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        total = tl.dot(weights.to(tl.float16), values.load([start, 0]), total * decay[:, None])
        peak, mass = higher, mass * decay + tl.sum(weights, 1)
    tl.store(out + at, total / mass[:, None], rows[:, None] < length)


@gluon.jit
def _load_stages(a, b, lefts, rights, filled, drained, steps):
    for step in range(steps):
        stage = step % 2
        mbarrier.wait(drained.index(stage), (step // 2 + 1) % 2)
        mbarrier.expect(filled.index(stage), a.block_type.nbytes + b.block_type.nbytes)
        k = step * a.block_shape[1]
        tma.async_copy_global_to_shared(
            a, [gl.program_id(0) * 64, k], filled.index(stage), lefts.index(stage)
        )
        tma.async_copy_global_to_shared(b, [k, 0], filled.index(stage), rights.index(stage))


@gluon.jit
def _consume_stages(c, lefts, rights, filled, drained, steps):
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    total = gl.zeros([64, 64], gl.float32, layout)
    for step in range(steps):
        stage = step % 2
        mbarrier.wait(filled.index(stage), step // 2 % 2)
        total = hopper.warpgroup_mma(lefts.index(stage), rights.index(stage), total)
        mbarrier.arrive(drained.index(stage))
    result = gl.allocate_shared_memory(c.dtype, c.block_shape, c.layout, total.to(c.dtype))
    hopper.fence_async_shared()
    tma.async_copy_shared_to_global(c, [gl.program_id(0) * 64, 0], result)
    tma.store_wait(0)


@gluon.jit
def dot_with_a_producer_warp(a, b, c, steps):
    lefts = gl.allocate_shared_memory(a.dtype, [2, a.block_shape[0], a.block_shape[1]], a.layout)
    rights = gl.allocate_shared_memory(b.dtype, [2, b.block_shape[0], b.block_shape[1]], b.layout)
    filled = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    drained = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(2):
        mbarrier.init(filled.index(stage), count=1)
        mbarrier.init(drained.index(stage), count=1)
    gl.warp_specialize(
        [
            (_consume_stages, (c, lefts, rights, filled, drained, steps)),
            (_load_stages, (a, b, lefts, rights, filled, drained, steps)),
        ],
        [1],
        [24],
    )
