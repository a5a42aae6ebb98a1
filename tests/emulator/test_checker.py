"""Each rule of the checker: a kernel that breaks it, and a near miss that must pass."""

import numpy as np
import pytest

from boxlift import KernelFault
from emulator.harness import aligned, run, wait

TOP = ".shared .align 8 .b64 full; .shared .align 8 .b64 empty;"
# %r1 is the thread's own word of shared memory, %r2 its neighbour's, and %r3 one of the other warp.
SETUP = """mad.lo.u32 %r1, %t, 4, %s; xor.b32 %r2, %r1, 4; xor.b32 %r3, %r1, 128;
    setp.lt.u32 %p7, %t, 32; setp.eq.u32 %p6, %t, 32; mov.b32 %r0, 0;"""
WRITE, READ_NEAR, READ_FAR = (
    "st.shared.u32 [%r1], %t;",
    "ld.shared.u32 %r0, [%r2];",
    "ld.shared.u32 %r0, [%r3];",
)
SYNC, PROXY, OUTPUT = "bar.sync 0;", "fence.proxy.async;", "st.global.u32 [%at0], %r0;"
LOAD = "@%w0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%s], [%a1], 256, [full];"
EXPECT = "@%w0 mbarrier.arrive.expect_tx.shared.b64 _, [full], 256;"
STORE = "mad.wide.u32 %d7, %c, 256, %a0; @%w0 cp.async.bulk.global.shared::cta.bulk_group [%d7], [%s], 256;"
COMMIT, DRAIN = "cp.async.bulk.commit_group;", "cp.async.bulk.wait_group.read 0;"
ARRIVE = "mbarrier.arrive.shared.b64 _, [full];"
INVAL = "@%w0 mbarrier.inval.shared.b64 [full];"
CLUSTER = "barrier.cluster.arrive; barrier.cluster.wait;"
REMOTE = "mov.u32 %r9, %cluster_ctarank; xor.b32 %r9, %r9, 1; mapa.shared::cluster.u32 %r4, %r1, %r9;"
REMOTE_BARRIER = f"{REMOTE} mov.u32 %r5, full; mapa.shared::cluster.u32 %r5, %r5, %r9;"


def init(count):
    return f"@%w0 mbarrier.init.shared.b64 [full], {count};"


LOADED = f"{init(1)} {SYNC} {EXPECT} {LOAD} {wait('full')}"
# CTA 0 writes its elements and raises a flag. CTA 1 waits for the flag and reads them.
HAND_OVER = """setp.eq.u32 %p0, %c, 0; @!%p0 bra consume; st.global.u32 [%at0], 1; {} exit;
    consume: @!%w0 bra go; spin: ld.{}.gpu.u32 %r0, [%a1]; setp.eq.u32 %p0, %r0, 0; @%p0 bra spin;
    go: {} ld.global.u32 %r0, [%at0+-256];"""
RELEASE = "@%w0 st.release.gpu.u32 [%a1], 1;"

# By name: the report, the kernel with a hole in it, what makes it wrong, and what makes it right.
RULES = {
    "read after write": ("race: a read of smem", f"{WRITE} ? {READ_FAR}", "bar.warp.sync -1;", SYNC),
    "within a warp": ("race: a read of smem", f"{WRITE} ? {READ_NEAR}", "", "bar.warp.sync -1;"),
    "write after read": ("race: a write", f"{WRITE} {SYNC} {READ_FAR} ? st.shared.u32 [%r1], 0;", "", SYNC),
    "an older reader": (
        "race: a write",
        f"{WRITE} {SYNC} {READ_NEAR} ld.shared.u32 %r0, [%r1]; ? {WRITE}",
        "",
        SYNC,
    ),
    "one address, one instruction": ("race: a write", "st.shared.u32 [%s], ?;", "%t", "%c"),
    "one address, two instructions": (
        "race: a write",
        "@%w0 st.shared.u32 [%s], 1; @%p6 st.shared.u32 [%s], ?;",
        "2",
        "1",
    ),
    "neighbouring bytes": (
        "race: a write",
        "mad.lo.u32 %r4, %t, 1, %s; st.shared.u8 [%r4], %t; st.shared.u8 [%r4+?], 0;",
        "1",
        "64",
    ),
    "a barrier for too few": ("race", f"{WRITE} bar.sync 1, ?; {READ_FAR}", "32", "64"),
    "atomics and stores": (
        "race",
        f"@%w0 st.shared.u32 [%s], 0; {SYNC} red.shared.add.u32 [%s], 1; ? @%p6 st.shared.u32 [%s], 0;",
        "",
        SYNC,
    ),
    "a flag in shared memory": (
        "race: a read of smem",
        f"""@%w0 st.shared.u32 [%s+512], 0; {SYNC} @%p6 st.shared.u32 [%s], 1;
        @%p6 st.?.cta.shared.u32 [%s+512], 1; @!%w0 exit;
        spin: ld.acquire.cta.shared.u32 %r0, [%s+512]; setp.eq.u32 %p0, %r0, 0; @%p0 bra spin;
        ld.shared.u32 %r0, [%s];""",
        "relaxed",
        "release",
    ),
    "the last warp to count itself": (
        "race: a read of smem",
        f"""@%w0 st.shared.u32 [%s+512], 0; {SYNC} {WRITE} or.pred %p0, %w0, %p6; @!%p0 exit;
        atom.?.cta.shared.add.u32 %r0, [%s+512], 1; setp.eq.u32 %p0, %r0, 1; @%p0 {READ_FAR}""",
        "acquire",
        "acq_rel",
    ),
    "a mask that leaves a thread out": (
        "barrier-misuse: .* does not name it",
        "vote.sync.any.pred %p0, %p7, ?;",
        "0xffff",
        "-1",
    ),
    "a shuffle from an absent lane": (
        "(?s)uninitialized: a value from an absent lane.*takes no part",
        f"setp.gt.u32 %p0, %t, 15; @%p0 exit; shfl.sync.down.b32 %r0, %t, 8, 31, 0xffff; ? {OUTPUT}",
        "",
        "setp.lt.u32 %p0, %t, 8; @%p0",
    ),
    "reserved shared memory": (
        "out-of-bounds: .* outside the CTA's shared memory",
        f"mov.u32 %r4, ?; ld.shared.u32 %r0, [%r4]; {OUTPUT}",
        "512",
        "%reserved_smem_offset_1",
    ),
    "a load in flight": (
        "(?s)race: a read.*cp.async.bulk",
        f"{init(1)} {SYNC} {EXPECT} {LOAD} ? {READ_FAR}",
        SYNC,
        wait("full"),
    ),
    "a wait that nothing heeds": (
        "race: a read",
        f"{init(1)} {SYNC} {EXPECT} {LOAD} again: mbarrier.try_wait.parity.shared.b64 %p0, [full], "
        f"0; ? {READ_FAR}",
        "",
        "@!%p0 bra again;",
    ),
    "cp.async in flight": (
        "(?s)race: a read.*cp.async.wait_group",
        "cp.async.ca.shared.global [%r1], [%at1], 4; cp.async.commit_group; cp.async.wait_group ?; "
        f"{SYNC} {READ_FAR}",
        "1",
        "0",
    ),
    "cp.async on an mbarrier": (
        "race: a read",
        f"{init(64)} {SYNC} cp.async.ca.shared.global [%r1], [%at1], 4; ? {wait('full')} {READ_FAR}",
        ARRIVE,
        "cp.async.mbarrier.arrive.noinc.shared.b64 [full];",
    ),
    "a fence after cp.async": (
        "missing-fence",
        f"cp.async.ca.shared.global [%r1], [%at1], 4; ? {SYNC} {STORE} {COMMIT} {DRAIN}",
        f"{PROXY} cp.async.wait_all;",
        f"cp.async.wait_all; {PROXY}",
    ),
    "a store in flight": (
        "race: a write",
        f"{WRITE} {PROXY} {SYNC} {STORE} {COMMIT} {DRAIN} ? {WRITE}",
        "",
        SYNC,
    ),
    "a fence by the writers": (
        "missing-fence",
        f"{WRITE} ? {SYNC} {STORE} {COMMIT} {DRAIN}",
        f"@%w0 {PROXY}",
        PROXY,
    ),
    "a fence by the issuer": (
        "missing-fence",
        f"{WRITE} {SYNC} ? {STORE} {COMMIT} {DRAIN}",
        "fence.proxy.async.global;",
        f"@%w0 {PROXY}",
    ),
    "a refill after reads": (
        "missing-fence: an asynchronous write",
        f"{LOADED} {READ_FAR} ? {SYNC} {EXPECT} {LOAD} {wait('full', 1)}",
        "",
        PROXY,
    ),
    "exit with a store in flight": (
        "race: CTA .* bulk store",
        f"{WRITE} {PROXY} {SYNC} {STORE} ? {DRAIN}",
        "",
        COMMIT,
    ),
    "exit with a load in flight": (
        "race: CTA .* copy",
        f"{init(1)} {SYNC} {EXPECT} {LOAD} @%p7 exit; ?",
        "",
        wait("full"),
    ),
    "use before init": ("race: .* before it is initialized", f"{init(64)} ? {ARRIVE}", "", SYNC),
    "use after inval": (
        "(?s)barrier-misuse: no mbarrier.*invalidates it",
        f"{init(64)} {SYNC} {INVAL} {SYNC} ? {SYNC} {ARRIVE}",
        "",
        init(64),
    ),
    "inval while in use": ("barrier-misuse: .* invalidated while", f"{LOADED} ? {INVAL}", "", SYNC),
    "init while live": ("barrier-misuse: .* while it is live", f"{LOADED} {SYNC} ? {init(1)}", "", INVAL),
    "data over a barrier": (
        "barrier-misuse: .* accessed as data",
        f"{LOADED} {SYNC} ? @%w0 st.shared.u32 [full], 0;",
        "",
        INVAL,
    ),
    "a count out of range": (
        "barrier-misuse: .* 1 to 1048575",
        f"add.u32 %r4, %t, ?; {init('%r4')}",
        "1048576",
        "1048575",
    ),
    "too many arrivals": (
        "barrier-misuse: .* pending",
        f"{init(3)} @%w0 mbarrier.arrive.shared.b64 _, [full], ?;",
        "4",
        "3",
    ),
    "an unseen phase": (
        "barrier-misuse: .* before any wait",
        f"{init(64)} {SYNC} {ARRIVE} {SYNC} ? {ARRIVE}",
        "",
        wait("full"),
    ),
    "a lapped waiter": (
        "(?s)(barrier-misuse|deadlock).*lap",
        f"{init(1)} {SYNC} @%w0 {ARRIVE} {wait('full')} ? @%w0 {ARRIVE}",
        "",
        SYNC,
    ),
    "a skipped phase": (
        "barrier-misuse: .* same parity",
        f"""{init(1)} {SYNC} @!%w0 bra late; {ARRIVE} {wait("full")} {ARRIVE} {wait("full", 1)}
        late: ? {wait("full", 1)}""",
        "",
        SYNC,
    ),
    "a first try with the wrong parity": (
        "barrier-misuse: .* parity that passes",
        f"""{init(1)} {SYNC} {EXPECT} {LOAD} mbarrier.try_wait.parity.shared.b64 %p0, [full], ?;
        @%p0 bra done; {wait("full")} done: {READ_FAR}""",
        "1",
        "0",
    ),
    "a wait that passes before the copy": (
        "(?s)(race|uninitialized).*parity 1, which passes at once",
        f"""{init(1)} {SYNC} @%p7 bra produce; {wait("full", "?")} {READ_FAR} {OUTPUT} bar.arrive 1, 64; exit;
        produce: {EXPECT} {LOAD} bar.sync 1, 64;""",
        "1",
        "0",
    ),
    "an old token": (
        "barrier-misuse: .* token of phase 0",
        f"""{init(1)} @!%w0 exit; mbarrier.arrive.shared.b64 %d0, [full];
        {wait("full")} {ARRIVE} {wait("full", 1)}
        mbarrier.arrive.shared.b64 %d1, [full]; again: mbarrier.test_wait.shared.b64 %p0, [full], ?;
        @!%p0 bra again;""",
        "%d0",
        "%d1",
    ),
    "too few bytes": (
        "(?s)expects 128 bytes, 256 arrived",
        LOADED.replace("], 256;", "], ?;", 1),
        "128",
        "256",
    ),
    "too many bytes": (
        "(?s)deadlock.*expects 768 bytes, 256 arrived.*arrive.expect_tx.*cp.async.bulk",
        LOADED.replace("], 256;", "], ?;", 1),
        "768",
        "256",
    ),
    "bytes expected too late": (
        "barrier-misuse",
        f"{init(1)} {SYNC} @%w0 mbarrier.expect_tx.shared.b64 [full], 256; {LOAD} ? @%p6 "
        f"{ARRIVE} {wait('full')}",
        "",
        SYNC,
    ),
    "a missing arrival": (
        "(?s)deadlock.*expects 65 arrivals, 64 came",
        f"{init('?')} {SYNC} {ARRIVE} {wait('full')}",
        "65",
        "64",
    ),
    "different barriers": (
        "(?s)deadlock.*named barrier 1, which expects 64 threads; 32 arrived",
        "@%p7 bar.sync 1; @!%p7 bar.sync ?;",
        "2",
        "1",
    ),
    "a divergent barrier": (
        "barrier-misuse: .* two instructions",
        "@%w0 ?.sync 0; @!%w0 ?.sync 0;",
        "bar",
        "barrier",
    ),
    "different counts": (
        "barrier-misuse: .* told to expect",
        "@%p7 bar.sync 1, 64; @!%p7 bar.sync 1, ?;",
        "32",
        "64",
    ),
    "an arrival that can run ahead": (
        "barrier-misuse: .* timing decides",
        """@%p7 bar.arrive 1, 64; @!%p7 bar.sync 1, 64; ? @%p7 bar.arrive 1, 64; @!%p7 bar.sync 1, 64;""",
        "",
        SYNC,
    ),
    "a flag that nobody sets": (
        "(?s)deadlock.*looping",
        "spin: ld.volatile.global.u32 %r0, [%a1]; setp.eq.u32 %p0, %r0, ?; @%p0 bra spin;",
        "0",
        "1",
    ),
    "past shared memory": (
        "out-of-bounds: 4 bytes at smem\\+4096",
        "st.shared.u32 [%r1+?], 0;",
        "3844",
        "3840",
    ),
    "past global memory": (
        "out-of-bounds: a 4-byte read at byte",
        "ld.global.u32 %r0, [%at0+?];",
        "2048",
        "0",
    ),
    "past local memory": (
        "out-of-bounds: .*local",
        ".local .align 4 .b8 own[8]; mov.u64 %d0, own; st.local.u32 [%d0+?], 0;",
        "128",
        "4",
    ),
    "a misaligned vector": (
        "misaligned: a 16-byte access",
        "ld.global.v2.u64 {%d0, %d1}, [%a0+?];",
        "8",
        "16",
    ),
    "a misaligned word": ("misaligned: this shared address", "st.shared.u32 [%r1+?], 0;", "2", "4"),
    "unwritten output": (
        "(?s)uninitialized: .* stored to global.*loads smem\\+128",
        f"? {SYNC} {READ_FAR} {OUTPUT}",
        f"@%p7 {WRITE}",
        WRITE,
    ),
    "unwritten but selected away": (
        "uninitialized",
        f"@%p7 {WRITE} {SYNC} {READ_FAR} selp.b32 %r0, ?, %p7; {OUTPUT}",
        "%r0, 1",
        "1, %r0",
    ),
    "unwritten but masked": (
        "uninitialized",
        f"st.shared.u8 [%r1], 1; ld.shared.u32 %r0, [%r1]; and.b32 %r0, %r0, ?; {OUTPUT}",
        "511",
        "255",
    ),
    "unwritten but not stored": (
        "uninitialized",
        f"@%p7 {WRITE} {SYNC} {READ_FAR} shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1; ? {OUTPUT}",
        "@%p7",
        "@!%p7",
    ),
    "an unwritten branch": (
        "uninitialized: .* decides this branch",
        f"? {READ_NEAR} setp.eq.u32 %p0, %r0, 77; @%p0 exit;",
        "",
        WRITE + SYNC,
    ),
    "an unwritten address": (
        "uninitialized: .* forms this address",
        f"? {READ_NEAR} and.b32 %r0, %r0, 4; add.u32 %r0, %r0, %s; ld.shared.u32 %r0, [%r0];",
        "",
        WRITE + SYNC,
    ),
    "unwritten, passed on": (
        "uninitialized: a copy",
        f"ld.shared.u32 %r0, [%r1+256]; st.shared.u32 [%r1], ?; {PROXY} {SYNC} {STORE} {COMMIT} {DRAIN}",
        "%r0",
        "%t",
    ),
    "unwritten, through local memory": (
        "uninitialized",
        f".local .align 4 .b8 own[8]; {READ_NEAR} st.local.u32 [own], %r0; st.local.u32 [own+4], 1; "
        f"ld.local.u32 %r0, [own+?]; {OUTPUT}",
        "0",
        "4",
    ),
    "a grid barrier": (
        "race: a read of global",
        f"""{OUTPUT} {SYNC} @!%w0 bra go; mov.u32 %r4, %envreg2; mov.u32 %r5, %envreg1;
        mov.b64 %d0, {{%r4, %r5}}; red.release.gpu.add.u32 [%d0+4], 1;
        spin: ld.acquire.gpu.u32 %r0, [%d0+4]; setp.lt.u32 %p0, %r0, 2; @%p0 bra spin;
        go: ? xor.b32 %r4, %g, 64; mad.wide.u32 %d0, %r4, 4, %a0; ld.global.u32 %r0, [%d0];""",
        "",
        SYNC,
    ),
    "two CTAs write": ("race: a write of global.* of argument 0", "@%w0 st.global.u32 [%a0], ?;", "%c", "7"),
    "a CTA reads another's": (
        "race: a (read|write) of global",
        f"{OUTPUT} xor.b32 %r4, %g, ?; mad.wide.u32 %d0, %r4, 4, %a0; ld.global.u32 %r0, [%d0];",
        "64",
        "0",
    ),
    "atomics of a narrow scope": ("race: a write of global", "red.?.global.add.u32 [%a0], 1;", "cta", "gpu"),
    "no release": (
        "race: a read of global",
        HAND_OVER.format(f"{SYNC} @%w0 st.?.gpu.u32 [%a1], 1;", "acquire", SYNC),
        "relaxed",
        "release",
    ),
    "no acquire": (
        "race: a read of global",
        HAND_OVER.format(f"{SYNC} {RELEASE}", "?", SYNC),
        "relaxed",
        "acquire",
    ),
    "a fence as the acquire": (
        "race: a read of global",
        HAND_OVER.format(f"{SYNC} {RELEASE}", "relaxed", f"? {SYNC}"),
        "",
        "fence.acq_rel.gpu;",
    ),
    "no barrier before the release": (
        "race: a read of global",
        HAND_OVER.format(f"? {RELEASE}", "acquire", SYNC),
        "",
        SYNC,
    ),
    "no barrier after the acquire": (
        "race: a read of global",
        HAND_OVER.format(f"{SYNC} {RELEASE}", "acquire", "?"),
        "",
        SYNC,
    ),
    "threadfence": (
        "race: a read of global",
        HAND_OVER.format(f"? {SYNC} @%w0 red.global.add.u32 [%a1], 1;", "relaxed", SYNC),
        "membar.cta;",
        "membar.gl;",
    ),
    "reading back a bulk store": (
        "(?s)race: a read of global.*without .read",
        f"{WRITE} {PROXY} {SYNC} {STORE} {COMMIT} cp.async.bulk.wait_group? 0; {SYNC} "
        "ld.global.u32 %r0, [%at0];",
        ".read",
        "",
    ),
    "copying what threads wrote": (
        "missing-fence: a copy reads",
        f"mad.wide.u32 %a1, %c, 256, %a0; {OUTPUT} fence.proxy.async.?; {LOADED}",
        "shared::cta",
        "global",
    ),
}
CLUSTER_RULES = {
    "before the start": (
        "race: .* known to have started",
        f"{REMOTE} ? st.shared::cluster.u32 [%r4], 0; {CLUSTER}",
        SYNC,
        CLUSTER,
    ),
    "after the end": (
        "race: .* another CTA may still",
        f"{REMOTE} {CLUSTER} st.shared::cluster.u32 [%r4], 0; ?",
        SYNC,
        CLUSTER,
    ),
    "a relaxed arrival": (
        "race: a read",
        f"{REMOTE} {WRITE} barrier.cluster.arrive.?; barrier.cluster.wait; ld.shared::cluster.u32 %r0, "
        f"[%r4]; {CLUSTER}",
        "relaxed",
        "release",
    ),
    "an unfenced init": (
        "race: .* before it is initialized",
        f"""{REMOTE_BARRIER} {init(64)} ? {SYNC} barrier.cluster.arrive.relaxed; barrier.cluster.wait;
        mbarrier.arrive.shared::cluster.b64 _, [%r5]; {wait("full")}""",
        "",
        "fence.mbarrier_init.release.cluster;",
    ),
    "a release that stays in its CTA": (
        "race: .* an arrival of CTA scope",
        f"""{REMOTE_BARRIER} {init(64)} {CLUSTER} st.shared::cluster.u32 [%r4], %t;
        mbarrier.arrive.release.?.shared::cluster.b64 _, [%r5]; {wait("full")} {READ_FAR} {CLUSTER}""",
        "cta",
        "cluster",
    ),
    "a cluster fence before such a release": (
        "race: .* an arrival of CTA scope",
        f"""{REMOTE_BARRIER} {init(64)} {CLUSTER} st.shared::cluster.u32 [%r4], %t; fence.acq_rel.?;
        mbarrier.arrive.shared::cluster.b64 _, [%r5]; {wait("full")} {READ_FAR} {CLUSTER}""",
        "cta",
        "cluster",
    ),
    "a remote wait": (
        "barrier-misuse: .* own CTA",
        f"{REMOTE_BARRIER} {init(1)} {CLUSTER} mov.u32 %r6, full; "
        "mbarrier.test_wait.parity.shared.b64 %p0, [?], 1;",
        "%r5",
        "%r6",
    ),
}


def launch(body, **options):
    arrays = aligned(np.zeros(128, np.int32)), aligned(np.zeros(128, np.int32))
    return run(f"{SETUP}\n{body}", *arrays, grid=2, block=64, top=TOP, **options)


@pytest.mark.parametrize("name", RULES | CLUSTER_RULES)
def test_rule(name):
    report, body, wrong, right = (RULES | CLUSTER_RULES)[name]
    cluster = 2 if name in CLUSTER_RULES else None
    launch(body.replace("?", right), cluster=cluster)
    with pytest.raises(KernelFault, match=report):
        launch(body.replace("?", wrong), cluster=cluster)


@pytest.mark.parametrize(
    "apart", ["", "setp.ge.u32 %p1, %t, 64; @%p1 bra late; bar.sync %r4, 64; exit; late:"]
)
def test_two_groups_may_not_share_a_named_barrier(apart):
    body = f"{SETUP} shr.u32 %r4, %t, ?; {apart} bar.sync %r4, 64;"
    run(body.replace("?", "6"), block=128)
    with pytest.raises(KernelFault, match="more threads can be at named barrier 0"):
        run(body.replace("?", "7"), block=128)


def test_unchecked_runs_stop_only_for_what_stops_a_gpu():
    stopped = set()
    for name, (_, body, wrong, _) in RULES.items():
        try:
            launch(body.replace("?", wrong), check=False)
        except KernelFault as fault:
            stopped.add((fault.kind, name))
    assert {kind for kind, _ in stopped} == {"deadlock", "out-of-bounds", "misaligned", "barrier-misuse"}
    assert {name for kind, name in stopped if kind == "barrier-misuse"} == {
        "a count out of range",
        "too many arrivals",
    }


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
