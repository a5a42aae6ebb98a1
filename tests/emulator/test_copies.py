"""Bulk copies, tile copies and clusters, against layouts worked out element by element."""

import itertools

import numpy as np
import pytest

import boxlift
from boxlift import KernelFault, TensorMap
from emulator.harness import aligned, run, wait

ON_BARRIER = "mbarrier::complete_tx::bytes"
BARRIER = ".shared .align 8 .b64 landed;"
INIT = "@%w0 mbarrier.init.shared.b64 [landed], 1; bar.sync 0;"
FLUSH = "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"


def expect(size):
    return f"@%w0 mbarrier.arrive.expect_tx.shared.b64 _, [landed], {size};"


def box_at(corner):
    return f"[%a0, {{{', '.join(map(str, corner[::-1]))}}}]"


def load_tile(tensor_map, corner, size, footprint, offset=0):
    """The bytes of shared memory after a load."""
    out = aligned(np.zeros(footprint, np.uint8))
    run(
        f"""{INIT} {expect(size)}
        @%w0 cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.{ON_BARRIER}
        [%s+{offset}], {box_at(corner)}, [landed];
        {wait("landed")} @%w0 cp.async.bulk.global.shared::cta.bulk_group [%a1],
        [%s+{offset}], {footprint}; {FLUSH}""",
        tensor_map,
        out,
        top=BARRIER,
        shared=offset + footprint,
        check=size == footprint,
    )
    return out


def store_tile(
    tensor_map, corner, tile, instruction="cp.async.bulk.tensor.{}d.global.shared::cta", **options
):
    run(
        f"""{INIT} {expect(tile.nbytes)}
        @%w0 cp.async.bulk.shared::cluster.global.{ON_BARRIER} [%s], [%a1], {tile.nbytes}, [landed];
        {wait("landed")}
        @%w0 {instruction.format(len(corner))}.bulk_group {box_at(corner)}, [%s]; {FLUSH}""",
        tensor_map,
        aligned(tile),
        top=BARRIER,
        **options,
    )


@pytest.mark.parametrize(
    ("shape", "box", "corner", "swizzle", "offset", "steps"),
    [
        ((37,), (64,), (-8,), 0, 0, None),
        ((20, 72), (12, 64), (-3, 16), 128, 0, None),
        ((20, 72), (12, 64), (2, 8), 128, 384, None),
        ((20, 72), (12, 16), (15, 64), 64, 128, None),
        ((20, 72), (7, 8), (1, 0), 0, 0, (3, 1)),
        ((3, 9, 24), (2, 10, 16), (2, 0, 16), 32, 0, None),
        ((2, 3, 2, 3, 8), (2, 2, 1, 4, 8), (0, 1, 1, -1, 0), 0, 0, None),
        ((20, 72), (4, 8), (30, 0), 0, 0, None),
    ],
)
def test_tile_loads(shape, box, corner, swizzle, offset, steps):
    tensor = aligned(np.arange(1, 1 + np.prod(shape), dtype=np.uint16).reshape(shape))
    axes = [range(at, at + size, step) for at, size, step in zip(corner, box, steps or [1] * 5, strict=False)]
    indices, pitch = list(itertools.product(*axes)), swizzle or 2 * box[-1]
    expected = np.zeros(len(indices) // box[-1] * pitch // 2, np.uint16)
    for position, index in enumerate(indices):
        line, byte = divmod(offset + position // box[-1] * pitch + position % box[-1] * 2, 128)
        unit = byte // 16 ^ line % max(swizzle // 16, 1)
        if all(0 <= at < size for at, size in zip(index, shape, strict=True)):
            expected[(128 * line + 16 * unit + byte % 16 - offset) // 2] = tensor[index]
    tensor_map = TensorMap(tensor, box, swizzle=swizzle, element_strides=steps)
    found = load_tile(tensor_map, corner, 2 * len(indices), expected.nbytes, offset)
    assert found.view(np.uint16).tolist() == expected.tolist()


def test_nan_fill():
    found = load_tile(TensorMap(aligned(np.ones(6, np.float32)), (8,), fill="nan"), (0,), 32, 32)
    assert found.view(np.uint32).tolist() == [0x3F800000] * 6 + [0x7FF77FF7] * 2


def test_a_store_is_clipped_but_only_to_whole_units():
    whole, tile = aligned(np.zeros((4, 16), np.int32)), np.arange(1, 33, dtype=np.int32).reshape(2, 16)
    with pytest.warns(RuntimeWarning, match="ST-TAIL"):
        store_tile(TensorMap(whole[:3, :9], (2, 16)), (2, 4), tile)
    expected = np.zeros_like(whole)
    expected[2, 4:12] = tile[0, :8]
    assert whole.tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("corner", "kind", "rule"), [((0, 2), "misaligned", "COORD-16"), ((-1, 0), "out-of-bounds", "ST-NEG")]
)
def test_coordinates_that_stop_the_chip(corner, kind, rule):
    with pytest.raises(KernelFault, match=f"{kind}: {rule}"):
        store_tile(
            TensorMap(aligned(np.zeros((4, 8), np.int32)), (1, 4)), corner, np.ones(4, np.int32), check=False
        )


@pytest.mark.parametrize(
    ("operation", "dtype", "expected"),
    [
        ("add", np.float16, lambda a, b: a + 3 * b),
        ("min", np.int64, np.minimum),
        ("xor", np.uint32, np.bitwise_xor),
    ],
)
def test_reducing_stores_from_several_ctas(operation, dtype, expected):
    before, tile = np.random.default_rng(0).integers(0, 99, (2, 2, 16)).astype(dtype)
    tensor, instruction = aligned(before), f"cp.reduce.async.bulk.tensor.{{}}d.global.shared::cta.{operation}"
    store_tile(TensorMap(tensor, (2, 16)), (0, 0), tile, instruction, grid=3)
    assert tensor.tolist() == expected(before, tile).tolist()


def test_a_map_built_on_the_device_may_differ_by_cta():
    tensor, maps = aligned(np.arange(96, dtype=np.int32)), aligned(np.zeros(3 * 128, np.uint8))
    out, replace = (
        np.zeros(96, np.int32),
        "@%w0 tensormap.replace.tile.{}.shared::cta.b1024.b{} [%s], {};".format,
    )
    acquire = "fence.proxy.tensormap::generic.acquire.gpu [%d1], 128;"
    body = f"""{INIT} mad.lo.u32 %r1, %t, 4, %s; st.shared.u32 [%r1], 0; bar.warp.sync -1;
        mad.wide.u32 %d0, %c, 128, %a0; mad.wide.u32 %d1, %c, 128, %a1; mad.lo.u32 %r2, %c, 5, 3;
        {replace("global_address", 64, "%d0")} {replace("rank", 32, 0)} {replace("elemtype", 32, 3)}
        {replace("global_dim", 32, "0, %r2")} {replace("box_dim", 32, "0, 32")} bar.warp.sync -1;
        tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%d1],
        [%s], 128;
        {acquire} {expect(128)}
        @%w0 cp.async.bulk.tensor.1d.shared::cluster.global.{ON_BARRIER} [%s+128], [%d1, {{0}}], [landed];
        {wait("landed")} ld.shared.u32 %r0, [%r1+128]; st.global.u32 [%at2], %r0;"""
    run(body, tensor, maps, out, grid=3, top=BARRIER)
    assert out.tolist() == [n * (n % 32 < 3 + n // 32 * 5) for n in range(96)]
    with pytest.raises(KernelFault, match="missing-fence: a tensor map"):
        run(body.replace(acquire, ""), tensor, maps, out, grid=3, top=BARRIER)
    edit = f"{acquire} @%w0 tensormap.replace.tile.global_dim.global.b1024.b32 [%d1], 0, 32;"
    release = "fence.proxy.tensormap::generic.release.gpu;"
    run(body.replace(acquire, edit + release + acquire), tensor, maps, out, grid=3, top=BARRIER)
    assert out.tolist() == list(range(96))
    for fences, lacking in ((release, "acquire"), (acquire, "release")):
        with pytest.raises(KernelFault, match=f"missing-fence: .* no {lacking} fence"):
            run(body.replace(acquire, edit + fences), tensor, maps, out, grid=3, top=BARRIER)


def test_cp_async_fills_what_it_does_not_read():
    source, out = aligned(np.full(32 * 8, 0xFF, np.uint8)), np.zeros(32, np.uint64)
    body = """mad.lo.u32 %r1, %t, 8, %s; mad.wide.u32 %d0, %t, 8, %a0; rem.u32 %r2, %t, 9;
        cp.async.ca.shared.global [%r1], [%d0], 8, %r2; cp.async.wait_all;
        ld.shared.u64 %d1, [%r1]; st.global.u64 [%at1], %d1;"""
    run(body, source, out)
    assert out.tolist() == [256 ** (thread % 9) - 1 for thread in range(32)]


def test_cp_async_that_is_cut_short_asks_for_each_sector_once():
    source, out = aligned(np.arange(32 * 16).astype(np.uint8)), aligned(np.zeros(32 * 16, np.uint8))
    body = """mad.lo.u32 %r1, %t, 16, %s; mad.wide.u32 %d0, %t, 16, %a0; mad.wide.u32 %d1, %t, 16, %a1;
        min.u32 %r2, %t, 17; sub.u32 %r2, 17, %r2; min.u32 %r2, %r2, 16;
        cp.async.cg.shared.global [%r1], [%d0], 16, %r2; cp.async.wait_all;
        ld.shared.v2.u64 {%d2, %d3}, [%r1]; st.global.v2.u64 [%d1], {%d2, %d3};"""
    counters = run(body, source, out)
    assert out.tolist() == [n % 256 * (n % 16 < 17 - n // 16) for n in range(512)]
    # The first 17 threads read something, two in each sector.
    assert counters.global_bytes == 9 * 32 + out.nbytes


NEIGHBOUR = """mov.u32 %r9, %cluster_ctarank; xor.b32 %r8, %r9, 1; mad.lo.u32 %r1, %t, 4, %s;
        mov.u32 %r3, landed;
    mapa.shared::cluster.u32 %r2, %r1, %r8; mapa.shared::cluster.u32 %r3, %r3, %r8;"""
OPEN = f"@%w0 mbarrier.init.shared.b64 [landed], 1; {expect(128)} {CLUSTER_SYNC}"


@pytest.mark.parametrize(
    "exchange",
    [
        f"{CLUSTER_SYNC} st.shared::cluster.u32 [%r2], %g; {CLUSTER_SYNC}",
        f"{OPEN} st.async.weak.shared::cluster.{ON_BARRIER}.u32 [%r2], %g, [%r3]; {wait('landed')}",
        f"st.shared.u32 [%r1], 0; {OPEN} red.async.relaxed.cluster.shared::cluster.{ON_BARRIER}.add.u32 "
        "[%r2], %g, [%r3]; " + wait("landed"),
        f"""st.shared.u32 [%r1+128], %g; fence.proxy.async; {OPEN}
        @%w0 cp.async.bulk.shared::cluster.shared::cta.{ON_BARRIER} [%r2], [%r1+128], 128, [%r3];
        {wait("landed")} {CLUSTER_SYNC}""",
    ],
    ids=["st", "st.async", "red.async", "cp.async.bulk"],
)
def test_ctas_of_a_cluster_exchange_data(exchange):
    out = np.zeros(128, np.int32)
    body = f"{NEIGHBOUR} {exchange} ld.shared.u32 %r0, [%r1]; st.global.u32 [%at0], %r0;"
    run(body, out, grid=4, cluster=2, top=BARRIER)
    assert out.tolist() == [thread ^ 32 for thread in range(128)]


def test_multicast_reaches_the_ctas_of_its_mask():
    source, out = aligned(np.arange(32, dtype=np.int32)), np.zeros(128, np.int32)
    body = f"""{NEIGHBOUR} {OPEN} setp.eq.u32 %p0, %g, 0; mov.b16 %h0, MASK;
        @%p0 cp.async.bulk.shared::cluster.global.{ON_BARRIER}.multicast::cluster [%s], [%a0], 128,
        [landed], %h0;
        setp.eq.u32 %p0, %r9, 1; @%p0 exit; {wait("landed")} ld.shared.u32 %r0, [%r1];
        st.global.u32 [%at1], %r0;"""
    run(body.replace("MASK", "13"), source, out, grid=4, cluster=4, top=BARRIER)
    assert out.tolist() == [*range(32), *[0] * 32, *range(32), *range(32)]
    with pytest.raises(KernelFault, match=r"race: CTA \(1, 0, 0\) exits while a copy"):
        run(body.replace("MASK", "15"), source, out, grid=4, cluster=4, top=BARRIER)
    with pytest.raises(KernelFault, match="beyond the cluster of 4"):
        run(body.replace("MASK", "29"), source, out, grid=4, cluster=4, top=BARRIER, check=False)


def test_mbarrier_counts_tokens_and_drops():
    out = np.zeros(4, np.int32)
    body = """mbarrier.init.shared.b64 [landed], 5;
        mbarrier.arrive.noComplete.shared.b64 %d0, [landed], 2; mbarrier.pending_count.b64 %r0, %d0;
        mbarrier.arrive_drop.shared.b64 %d1, [landed], 2; mbarrier.expect_tx.shared.b64 [landed], 16;
        mbarrier.arrive.shared.b64 %d1, [landed];
        mbarrier.test_wait.shared.b64 %p0, [landed], %d1; selp.u32 %r1, 1, 0, %p0;
        mbarrier.complete_tx.shared.b64 [landed], 16;
        mbarrier.test_wait.shared.b64 %p0, [landed], %d1; selp.u32 %r2, 1, 0, %p0;
        mbarrier.arrive.noComplete.shared.b64 %d0, [landed], 1; mbarrier.pending_count.b64 %r3, %d0;
        st.global.v4.u32 [%a0], {%r0, %r1, %r2, %r3};"""
    run(body, out, block=1, top=BARRIER)
    assert out.tolist() == [5, 0, 1, 3]


def test_interleaved_maps_are_refused():
    tensor_map = TensorMap(aligned(np.zeros((2, 2, 8), np.uint16)), (1, 1, 8), interleave=16)
    with pytest.raises(boxlift.UnsupportedError, match="interleaved"):
        load_tile(tensor_map, (0, 0, 0), 16, 16)
