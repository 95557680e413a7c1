"""Each kind of fault has its own report, and the sound kernel beside it has none."""

import numpy as np
import pytest

from strata_build.simulator.errors import FaultError
from strata_build.simulator.faults import FaultKind
from support.ptx_kernels import run_body

OWN_CELL = "mad.lo.u32 %r0, %thread, 4, %tile;"
MIRROR_CELL = "xor.b32 %r1, %thread, 63; mad.lo.u32 %r1, %r1, 4, %tile;"
NEXT_LANES_CELL = "xor.b32 %r1, %thread, 1; mad.lo.u32 %r1, %r1, 4, %tile;"
WRITE = "st.shared.u32 [%r0], %thread;"
READ = "ld.shared.u32 %r2, [%r1];"
CLEAR = "st.shared.u32 [%r0], -1; bar.sync 0;"
FIRST_WARP = "setp.lt.u32 %p0, %thread, 32;"
COPY = "cp.async.ca.shared.global [%r0], [%at0], 4; cp.async.commit_group;"
HALF_SWAP = """ld.global.b32 %r0, [%at0+4]; xor.b32 %r1, %r0, {}; atom.global.cas.b32 %r0, [%at0+4], %r0, %r1;"""
WAIT_FOR_FLAG = "again: ld.volatile.global.u32 %r0, [%at0]; setp.eq.u32 %p1, %r0, 0; @%p1 bra again;"
SET_FLAG = "st.volatile.global.u32 [%at0], 1;"

# Each has a body with a gap, what makes it faulty, what makes it sound, and the report.
CASES = {
    "past a storage": ("st.global.u16 [%at0+{}], 1;", 6, 4, FaultKind.OUTSIDE_GLOBAL, "at offset 6 of the 6 bytes"),
    "before a storage": ("ld.u8 %r0, [%at0+{}];", -1, 0, FaultKind.OUTSIDE_GLOBAL, "reads 1 byte outside"),
    "partly past a storage": ("ld.global.{} %r0, [%at0+4];", "b32", "u16", FaultKind.OUTSIDE_GLOBAL, "reads 4 bytes"),
    "a swap of half a word": (HALF_SWAP, 0x10000, 0xFFFF, FaultKind.OUTSIDE_GLOBAL, "at offset 4 of the 6 bytes"),
    "past shared memory": (
        "st.shared.u32 [%tile+{}], 1;",
        256,
        252,
        FaultKind.OUTSIDE_SHARED,
        "outside the block's 256",
    ),
    "past local memory": (
        ".local .align 4 .b8 own[8]; st.local.u32 [own+{}], 1;",
        8,
        4,
        FaultKind.OUTSIDE_LOCAL,
        "outside its 8 bytes",
    ),
    "past the parameters": ("ld.param.u32 %r0, [array0+{}];", 8, 4, FaultKind.OUTSIDE_PARAMETERS, "8 constant bytes"),
    "misaligned": ("st.shared.v2.u32 [%tile+{}], {{%r0, %r0}};", 4, 8, FaultKind.MISALIGNED, "no multiple of 8"),
    "never written": (
        f"{OWN_CELL} {MIRROR_CELL} {{}} bar.sync 0; {READ}",
        "",
        WRITE,
        FaultKind.NEVER_WRITTEN,
        "never written",
    ),
    "a read after a write": (
        f"{OWN_CELL} {MIRROR_CELL} {FIRST_WARP} @%p0 {WRITE} {{}} @!%p0 {READ}",
        "",
        "bar.sync 0;",
        FaultKind.RACE,
        "reads 4 bytes of shared memory at offset 124, which races with a write by thread 31",
    ),
    "a write after a read": (
        f"{OWN_CELL} {MIRROR_CELL} {CLEAR} {FIRST_WARP} @!%p0 {READ} {{}} @%p0 {WRITE}",
        "",
        "bar.sync 0;",
        FaultKind.RACE,
        "which races with a read by thread 63",
    ),
    "within a warp": (
        f"{OWN_CELL} {NEXT_LANES_CELL} {WRITE} {{}} {READ}",
        "",
        "bar.warp.sync -1;",
        FaultKind.RACE,
        "races with a write by thread 1",
    ),
    "a copy in flight": (
        f"{OWN_CELL} {MIRROR_CELL} {COPY} cp.async.wait_group {{}}; bar.sync 0; {READ}",
        1,
        0,
        FaultKind.COPY_IN_FLIGHT,
        "has not waited for",
    ),
    "too large a count": ("bar.sync 1, {};", 96, 64, FaultKind.NOT_REACHED, "more threads than are left"),
    "two barriers": (
        f"{FIRST_WARP} @%p0 barrier.sync 0; @!%p0 barrier.sync {{}};",
        1,
        0,
        FaultKind.NOT_REACHED,
        "thread 32 waits somewhere else",
    ),
    "a barrier in each branch": (
        f"{FIRST_WARP} @%p0 {{0}}.sync 0; @!%p0 {{0}}.sync 0;",
        "bar",
        "barrier",
        FaultKind.OTHER_BARRIER,
        "thread 32 waits somewhere else",
    ),
    "round a barrier": (
        f"{FIRST_WARP} @%p0 {{}}; bar.sync 0; after: st.global.u16 [%at0], 1;",
        "bra after",
        "ret",
        FaultKind.SKIPPED_BARRIER,
        "thread 0 went round it",
    ),
    "a wait for nothing": (
        f"{FIRST_WARP} @!%p0 st.volatile.global.u32 [%at0], {{}}; {WAIT_FOR_FLAG}",
        0,
        1,
        FaultKind.HANG,
        "no running thread will ever end",
    ),
    "a trap": ("setp.eq.u32 %p0, %thread, {}; @%p0 trap;", 40, 64, FaultKind.TRAP, "thread 40 of block (0, 0, 0) runs"),
    "not a member": ("bar.warp.sync {};", 1, -1, FaultKind.UNDEFINED, "not in its own mask"),
}


def run(body, **launch):
    run_body(body, np.zeros(3, np.uint16), **{"threads": 64, "shared": 256, "arch": 86} | launch)


def report_of(body, **launch):
    with pytest.raises(FaultError) as raised:
        run(body, **launch)
    return raised.value.report


@pytest.mark.parametrize(("body", "faulty", "sound", "kind", "words"), CASES.values(), ids=CASES)
def test_a_fault_is_told_from_its_sound_twin(body, faulty, sound, kind, words):
    run(body.format(sound))
    report = report_of(body.format(faulty))
    assert report.kind == kind
    assert report.kernel == "probe"
    assert words in report.what


def test_a_race_names_both_instructions():
    reader, writer = report_of(CASES["a read after a write"][0].format("")).sites
    assert "ld.shared.u32" in reader.instruction
    assert "st.shared.u32" in writer.instruction


def test_without_race_checks_memory_is_still_guarded():
    run(CASES["within a warp"][0].format(""), checks=False)
    assert report_of("st.shared.u32 [%tile+256], 1;", checks=False).kind == FaultKind.OUTSIDE_SHARED


def test_on_pascal_a_warp_needs_no_barrier_and_cannot_wait_for_itself():
    run(CASES["within a warp"][0].format(""), arch=60)
    wait = f"setp.eq.u32 %p0, %thread, 5; @%p0 bra after; {WAIT_FOR_FLAG} after: {SET_FLAG}"
    run(wait, arch=70)
    report = report_of(wait, arch=60)
    assert report.kind == FaultKind.HANG_IN_STEP
    assert [site.thread for site in report.sites] == ["thread 0", "thread 5"]


@pytest.mark.parametrize("cores", [1, 2])
def test_a_block_can_wait_for_a_later_one_only_if_the_card_holds_both(cores):
    body = f"setp.eq.u32 %p0, %block, {{}}; @%p0 {SET_FLAG} {WAIT_FOR_FLAG}".format
    launch = {"arch": 75, "threads": 1024, "blocks": 50, "cores": cores}  # a T4 holds 40 of these
    run(body(39), **launch)
    assert "10 more blocks cannot start until one ends" in report_of(body(40), **launch).what
