"""Plans the launches of a stage: which axes are cut, which reductions are split, and what shares a kernel."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise

from boxlift.core.integers import ceil_div, maximum, minimum
from boxlift.fusion.mix_order import MixOrderNest
from boxlift.fusion.nest import Nest
from boxlift.fusion.sizes import any_dynamic
from boxlift.target import Target, limits
from boxlift.target.swizzle import SWIZZLE_PERIOD_BYTES
from boxlift.templates.operands import IndexedPointer, Iota, Route, transfers_of
from boxlift.templates.template import MAX_EXTENT, LaunchPlan, PlanOptions
from boxlift.templates.tiled.configs import CONFIGS, UNTUNED, TileConfig
from boxlift.templates.tiled.match import in_kernel_order
from boxlift.templates.tiled.partials import (
    MAX_SPLIT_BLOCKS_PER_SM,
    split_columns,
    split_reduction,
)
from boxlift.templates.tiled.realignment import is_misaligned
from boxlift.templates.tiled.sub_kernels import Mode, SubKernel, TiledNest, plan_sub_kernel
from boxlift.templates.tiled.tile_search import (
    BUSY_BLOCKS_PER_SM,
    BYTES_IN_FLIGHT,
    THREADS,
    computed_stream,
    loads_rows_at_once,
)

MAX_SUB_KERNELS = 8
"""The most copies of code in one kernel. With more nests than this, equal sub-kernels share theirs."""
MIN_SPLIT_STEPS = 4
MIN_READS_PER_PARTIAL = 64
"""A block reads this many times the bytes of its partial results, if that leaves a block for every SM."""
MIN_MISALIGNED_READS_PER_PARTIAL = 48
"""Misaligned rows touch extra sectors already, so a block reads this many times even if SMs stay idle."""
MIN_DYNAMIC_STEPS_TO_SPLIT = 16
"""With dynamic sizes, a split also costs two more kernels to compile."""
_SCALAR_PARAMETER_BYTES = 8


@dataclass(frozen=True)
class TiledPlan:
    sub_kernels: tuple[SubKernel, ...]
    """Each has its own range of thread blocks."""
    target: Target

    @property
    def threads(self) -> int:
        return max(limits.WARP_THREADS, *(each.layout.thread_count for each in self.sub_kernels))

    @property
    def runs(self) -> list[range]:
        """The positions of the sub-kernels, in runs that share one copy of the code."""
        shares = len(self.sub_kernels) > MAX_SUB_KERNELS
        keys = [each if shares and _can_share(each) else i for i, each in enumerate(self.sub_kernels)]
        ends = accumulate(len(list(run)) for _, run in groupby(keys))
        return [range(start, stop) for start, stop in pairwise([0, *ends])]

    @property
    def cluster(self) -> int:
        return self.sub_kernels[0].cluster

    @property
    def name(self) -> str:
        return "reduction" if any(each.reduced for each in self.sub_kernels) else "pointwise"


@dataclass(frozen=True)
class TunableStage:
    """Nests that may run in any order, or at once."""

    nests: Sequence[Nest]
    options: PlanOptions

    library_op = None

    def config_count(self) -> int:
        return len(CONFIGS)

    def launches(self, config: int) -> list[LaunchPlan]:
        return list(plan_stage(self.nests, self.options, CONFIGS[config]))


def plan_stage(
    nests: Sequence[Nest], options: PlanOptions, config: TileConfig = UNTUNED
) -> Iterator[LaunchPlan]:
    first: list[TiledNest] = []
    finishing: list[TiledNest] = []
    for nest in map(in_kernel_order, nests):
        if isinstance(nest, MixOrderNest):
            storing, splits, totals = split_columns(nest, options.target)
            first.append(replace(_plan(storing, options, config), counts=(splits,)))
            finishing += [_plan(in_kernel_order(total), options, UNTUNED) for total in totals]
            continue
        for piece in _cut_long_axes(nest, nest.kept):
            planned = _plan(piece, options, config)
            if len(nests) > MAX_SUB_KERNELS:
                planned = _without_tensor_maps(planned, options, config)
            row_parts = list(_cut_long_axes(planned.nest, piece.reduced))
            splits = _splits(planned, options.target)
            if splits * len(row_parts) == 1:
                first.append(planned)
                continue
            partial_nests, total = split_reduction(planned.nest, row_parts, splits, options.target)
            for partial in (_plan(partial_nest, options, config) for partial_nest in partial_nests):
                sub_kernel = replace(partial.sub_kernel, mode=Mode.SPLIT)
                first.append(replace(partial, sub_kernel=sub_kernel, counts=(splits,)))
            finishing.append(_plan(in_kernel_order(total), options, UNTUNED))
    for batch in (*_batches(first), *_batches(finishing)):
        yield LaunchPlan(TiledPlan(tuple(each.sub_kernel for each in batch), options.target), batch)


def _plan(nest: Nest, options: PlanOptions, config: TileConfig) -> TiledNest:
    planned = plan_sub_kernel(nest, options, config) or plan_sub_kernel(nest, options)
    assert planned is not None, "fusion made a nest that does not fit"
    return planned


def _without_tensor_maps(planned: TiledNest, options: PlanOptions, config: TileConfig) -> TiledNest:
    """The nest by pointers if TMA only streams it, so that it can share its code with the others."""
    accesses = [access for _, access, _ in transfers_of(planned.arguments)]
    is_chosen = options.use_tensor_descriptor or config.tma
    if is_chosen or _can_share(planned.sub_kernel) or any(access.is_transposed for access in accesses):
        return planned
    planned = _plan(planned.nest, options, replace(config, tma=False))
    reason = "it is one of many tensors that share a kernel's code"
    return replace(planned, arguments=tuple(each._replace(reason=reason) for each in planned.arguments))


def _can_share(sub_kernel: SubKernel) -> bool:
    """Shared code picks its parameters at run time, which it cannot do for a tensor map."""
    return all(each.route is not Route.TMA for each in sub_kernel.transfers)


def _cut_long_axes(nest: Nest, axes: Sequence[int]) -> Iterator[Nest]:
    for axis in axes:
        if (size := nest.shape[axis]) > MAX_EXTENT + 1:
            # Pieces start on round numbers, to keep their alignment. None is left with a single element.
            starts = range(0, size - 1, MAX_EXTENT)
            for start, stop in zip(starts, [*starts[1:], size], strict=True):
                yield from _cut_long_axes(nest.narrow(axis, start, stop - start), axes)
            return
    yield nest


def _splits(planned: TiledNest, target: Target) -> int:
    """The blocks that share each row. Only the shape and the chip decide, so every run gives the same sum."""
    nest, sub_kernel, sms = planned.nest, planned.sub_kernel, target.multiprocessors
    streams = [a for _, a, _ in transfers_of(planned.arguments) if a.is_streamed and not a.per_row]
    streams = streams or [computed_stream(nest)]
    if sub_kernel.mode is not Mode.LOOP or loads_rows_at_once(nest, streams):
        return 1
    counts = [ceil_div(size, extent) for size, extent in zip(nest.shape, sub_kernel.tile, strict=True)]
    steps = math.prod(counts[axis] for axis in nest.reduced)
    blocks, is_dynamic = math.prod(counts[axis] for axis in nest.kept), any_dynamic(nest.shape)
    if is_dynamic and steps < MIN_DYNAMIC_STEPS_TO_SPLIT:
        return 1
    if blocks >= BUSY_BLOCKS_PER_SM * sms and blocks * bytes_in_flight(planned) >= sms * BYTES_IN_FLIGHT:
        return 1
    # All blocks are resident at once, so that none is left to finish alone. The mbarriers precede the tiles.
    stage_bytes = sum(each.shared.footprint_bytes for each in sub_kernel.transfers if each.shared)
    shared_bytes = SWIZZLE_PERIOD_BYTES + sub_kernel.stages * stage_bytes
    resident = target.resident_ctas(sub_kernel.layout.thread_count, shared_bytes)
    most = maximum(min(resident, MAX_SPLIT_BLOCKS_PER_SM * sms) // blocks, 1)
    to_fill_the_chip = 1 if is_dynamic else ceil_div(sms, blocks)
    nodes, groups = nest.expression.nodes, nest.expression.reduction_groups
    partial_bytes = sum(nodes[source].element.bytes for group in groups for source in nodes[group[0]].inputs)
    row_bytes = math.prod(sub_kernel.tile.keeping(nest.reduced)) * sum(a.element_bytes for a in streams)
    wanted = max(MIN_SPLIT_STEPS, MIN_READS_PER_PARTIAL * partial_bytes // max(row_bytes, 1))
    least_reads = MIN_MISALIGNED_READS_PER_PARTIAL if any(map(is_misaligned, streams)) else 0
    least = max(least_reads * partial_bytes // max(row_bytes, 1), 1)
    steps_per_split = maximum(ceil_div(steps, most), max(min(wanted, steps // to_fill_the_chip), least))
    return ceil_div(steps, steps_per_split)


def bytes_in_flight(planned: TiledNest) -> int:
    """What one block has asked of global memory when it first waits, not counting broadcasts and padding."""
    sub_kernel = planned.sub_kernel
    elements = math.prod(map(minimum, sub_kernel.tile, planned.nest.shape))
    return sum(
        (sub_kernel.stages if transfer.route is Route.TMA else 1) * elements * transfer.element.bytes
        for transfer, access, _ in transfers_of(planned.arguments)
        if not access.is_store and not access.is_broadcast
    )


def _batches(nests: Iterable[TiledNest]) -> Iterator[tuple[TiledNest, ...]]:
    """As few launches as the room for kernel parameters allows. A launch has one block and cluster size."""
    by_size: dict[tuple[int, int], list[TiledNest]] = {}
    for planned in nests:
        size = max(planned.sub_kernel.layout.thread_count, THREADS), planned.sub_kernel.cluster
        by_size.setdefault(size, []).append(planned)
    for members in by_size.values():
        alike: dict[object, list[TiledNest]] = {}
        for position, planned in enumerate(members):
            shares = len(members) > MAX_SUB_KERNELS and _can_share(planned.sub_kernel)
            alike.setdefault(planned.sub_kernel if shares else position, []).append(planned)
        batch: list[TiledNest] = []
        copies = room = 0
        for run in alike.values():
            needed = _parameter_bytes(run[0].sub_kernel)
            for planned in run:
                copies += planned is run[0]
                if not batch or copies > MAX_SUB_KERNELS or needed > room:
                    if batch:
                        yield tuple(batch)
                    batch, copies, room = [], 1, limits.MAX_PARAMETER_BYTES
                batch.append(planned)
                room -= needed
        yield tuple(batch)


def _parameter_bytes(sub_kernel: SubKernel) -> int:
    """An upper bound, padding included."""
    pointers = [each for each in sub_kernel.transfers if each.route is not Route.TMA]
    scalars = 2 * len(sub_kernel.tile) + 6 + len(sub_kernel.operands)
    scalars += sum(len(each.axes) + 2 for each in pointers)
    scalars += sum(len(each.axes) for each in sub_kernel.operands if isinstance(each, Iota))
    scalars += sum(
        2 * each.method.index_count for each in pointers if isinstance(each.method, IndexedPointer)
    )
    padded_map_bytes = limits.TENSOR_MAP_BYTES + limits.TENSOR_MAP_ALIGNMENT_BYTES
    return (len(sub_kernel.transfers) - len(pointers)) * padded_map_bytes + scalars * _SCALAR_PARAMETER_BYTES
