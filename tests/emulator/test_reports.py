"""What a report says, and how loops that do not end are told from those that do."""

import numpy as np
import pytest

from boxlift import KernelFault
from emulator.harness import run
from emulator.pieces import (
    OUTPUT,
    READ_FAR,
    SETUP,
    SYNC,
    TOP,
    WRITE,
    init,
)


def test_a_report_names_both_accesses_by_source_line():
    body = f".loc 1 10 5\n{WRITE}\n.loc 1 30 1\n.loc 2 4 9, function_name name, inlined_at 1 30 1\n{READ_FAR}"
    top = '.file 1 "tile.cu"\n.file 2 "helpers.h"\n.section .debug_str { name: .b8 0 }'
    with pytest.raises(KernelFault) as caught:
        run(f"{SETUP}\n{body}", block=64, top=top)
    assert str(caught.value).splitlines() == [
        "race: a read of smem+128 in shared memory is not ordered after an earlier write",
        "  --> helpers.h:4:9, inlined at tile.cu:30:1 (PTX line 21)",
        "      ld.shared.u32 %r0, [%r3]",
        "      by threads 0-63 of CTA (0, 0, 0)",
        "  --> tile.cu:10:5 (PTX line 18)",
        "      st.shared.u32 [%r1], %t",
        "      the earlier write, by thread 32 of CTA (0, 0, 0)",
        "  fix: put a barrier between the two: bar.sync, bar.warp.sync within a warp, or an mbarrier",
    ]


@pytest.mark.parametrize(
    ("symbol", "name"),
    [("_ZZ5scalePfE4tile", "tile"), ("_ZZ1kILi4EEvvE2s2_0", "s2"), ("_ZN3lib4smemE", "smem"), ("a1b", "a1b")],
)
def test_a_report_gives_a_variable_its_name_in_the_source(symbol, name):
    with pytest.raises(KernelFault, match=rf"a write of {name}\+0"):
        run(f"st.shared.u32 [{symbol}], %t;", top=f".shared .b32 {symbol};")


def test_a_fault_in_one_cta_of_many_names_it():
    with pytest.raises(KernelFault, match=r"thread 5 of CTA \(700, 0, 0\)"):
        run("setp.eq.u32 %p0, %g, 22405; @%p0 st.shared.u32 [%s], 1; ld.shared.u32 %r0, [%s];", grid=900)


def test_an_endless_loop_uses_up_a_budget_that_can_be_raised():
    body = "mov.b32 %r0, 0; again: add.u32 %r0, %r0, 1; setp.ne.u32 %p0, %r0, 20000; @%p0 bra again;"
    with pytest.raises(KernelFault, match=r"deadlock: .* budget of 30000 steps"):
        run(body, budget=30000)
    assert run(body, budget=70000).warp_instructions > 60000


@pytest.mark.parametrize("busywork", ["add.u32 %r1, %r1, 1;", "st.global.u32 [%at0+512], %g;"])
def test_a_poll_that_keeps_busy_uses_up_the_budget_too(busywork):
    body = f"spin: ld.volatile.global.u32 %r0, [%a0]; {busywork} setp.eq.u32 %p0, %r0, 0; @%p0 bra spin;"
    with pytest.raises(KernelFault, match="deadlock"):
        run(f"{body} st.global.u32 [%at0], %r1;", np.zeros(256, np.int32), grid=2, budget=3000)


def test_a_loop_whose_counter_lives_in_shared_memory_is_no_deadlock():
    out = np.zeros(1, np.int32)
    body = f"""st.shared.u32 [%s], 0;
        again: ld.volatile.shared.u32 %r0, [%s]; add.u32 %r0, %r0, 1; st.volatile.shared.u32 [%s], %r0;
        setp.lt.u32 %p0, %r0, 100; @%p0 bra again; {OUTPUT}"""
    run(body, out, block=1)
    assert out.tolist() == [100]


def test_a_poll_may_give_up():
    out = np.ones(32, np.int32)
    run(
        f"{init(1)} {SYNC} mbarrier.try_wait.parity.shared.b64 %p0, [full], 0; selp.b32 %r0, 1, "
        f"0, %p0; {OUTPUT}",
        out,
        top=TOP,
    )
    assert not out.any()
