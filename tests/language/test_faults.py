"""Classic bugs of TMA kernels, in the language. A report must name the lines marked with its bug."""

import re
from pathlib import Path

import numpy as np
import pytest

import boxlift
import boxlift.language as bl

SLOTS = 3


@bl.kernel(threads=160)
def doubling(source, target, *, bug):
    results, slots = target.tile(2), source.tile(SLOTS - (bug == "overrun"))
    full, empty = bl.mbarrier.create(SLOTS), bl.mbarrier.create(SLOTS)
    with bl.one_thread():
        full.init(arrivals=1)
        readers = 128 + (bug == "count_high") - (bug == "count_low")
        empty.init(arrivals=readers)  # count_high count_low no_sync_after_init
        bl.mbarrier.fence_init()
    if bug != "no_sync_after_init":
        bl.sync_threads()
    steps = source.shape[0] // 32
    with bl.warps(4), bl.one_thread():
        for step in bl.loop(steps):
            slot = step % SLOTS
            if bug != "no_empty_wait":
                empty[slot].wait(parity=step // SLOTS + 1)
            factor = {"expect_large": 3, "expect_small": 0.5}.get(bug, 1)
            full[slot].arrive_expecting(int(4096 * factor))  # expect_large expect_small no_empty_wait
            bl.tma.load(source, (32 * step, 0), slots[slot], full[slot])  # overrun no_wait
    with bl.warps(0, 4) as thread:
        for step in bl.loop(steps):
            slot, result = step % SLOTS, results[step % 2]
            if bug != "no_wait":
                full[slot].wait(parity=step // SLOTS + (bug == "wrong_parity"))  # wrong_parity
            places = [(thread // 8 + half, thread % 8 * 4) for half in (0, 16)]
            values = [slots[slot].load(place, 4) for place in places]
            bl.tma.fence()
            empty[slot].arrive()
            if bug != "no_store_wait":
                with bl.one_thread():
                    bl.tma.wait_stores(1)
            bl.sync_threads()
            for place, value in zip(places, values, strict=True):
                result.store(place, 2 * value)  # no_store_fence no_store_wait
            if bug != "no_store_fence":
                bl.tma.fence()
            bl.sync_threads()
            with bl.one_thread():
                bl.tma.store(target, (32 * step, 0), result)  # no_store_fence no_store_wait
                bl.tma.commit_stores()
        with bl.one_thread():
            bl.tma.wait_stores()


@bl.kernel(threads=32, cluster=2)
def halves(source, out, *, bug):
    rank = bl.cluster_rank()
    tile, landed = bl.shared((2, 12 if bug == "misaligned" else 32), bl.f32), bl.mbarrier.create()
    with bl.one_thread():
        landed.init(arrivals=1)
    bl.sync_cluster()
    with bl.one_thread():
        landed.arrive_expecting(tile.bytes // (2 if bug == "forgets_the_peer" else 1))  # forgets_the_peer
        bl.tma.load(source, rank * 32, tile[rank], landed, multicast=0b11)  # misaligned
    landed.wait(parity=0)
    out[rank, bl.thread_index()] = tile[0, bl.thread_index()] + tile[1, bl.thread_index()]
    bl.sync_cluster()


def run(bug):
    x = np.arange(256 * 32, dtype=np.float32).reshape(256, 32)
    out, sums = np.zeros_like(x), np.zeros((2, 32), np.float32)
    if bug not in ("misaligned", "forgets_the_peer"):
        doubling(boxlift.TensorMap(x, (32, 32)), boxlift.TensorMap(out, (32, 32)), grid=1, bug=bug)
    halves(boxlift.TensorMap(x.ravel(), (12 if bug == "misaligned" else 32,)), sums, grid=2, bug=bug)
    return x, out, sums


def test_without_a_bug():
    x, out, sums = run(None)
    np.testing.assert_array_equal(out, 2 * x)
    np.testing.assert_array_equal(sums, [x[0] + x[1]] * 2)


@pytest.mark.parametrize(
    ("bug", "kind"),
    [
        ("expect_large", "deadlock"),
        ("expect_small", "deadlock"),
        ("forgets_the_peer", "barrier-misuse"),
        ("no_wait", "race"),
        ("wrong_parity", "deadlock"),
        ("count_high", "deadlock"),
        ("count_low", "barrier-misuse"),
        ("no_sync_after_init", "race"),
        ("no_store_fence", "missing-fence"),
        ("no_empty_wait", "barrier-misuse"),
        ("no_store_wait", "race"),
        ("misaligned", "misaligned"),
        ("overrun", "out-of-bounds"),
    ],
)
def test_a_report_names_the_python_line(bug, kind):
    with pytest.raises(boxlift.KernelFault) as caught:
        run(bug)
    lines = Path(__file__).read_text(encoding="utf-8").splitlines()
    marked = {number for number, line in enumerate(lines, 1) if bug in line.partition("  # ")[2].split()}
    named = set(map(int, re.findall(rf"{re.escape(__file__)}:(\d+)", str(caught.value))))
    assert caught.value.kind == kind
    assert marked
    assert marked <= named
