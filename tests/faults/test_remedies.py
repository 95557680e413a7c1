"""The build keeps known faults out. The machine code shows it, and tests/results shows the numbers themselves."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import triton

from strata_build.compilers.faults import with_remedies
from strata_build.toolchains import cuda_toolchain
from strata_kernels.faults.machine_code import embedded_ptx
from strata_kernels.faults.patterns import PATTERNS
from strata_kernels.lowering.table import why_unremedied
from strata_kernels.processes.children import Children
from strata_matrix import Version, arch_for, find_cell
from support.projects import FAULTY, Project

TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"
SAME_INPUT_TWICE = re.compile(r"VIMNMX3\S* \w+, (R\d+), \1,")  # max(x, -x) without its negation
LOST_CONSTANT = re.compile(r"VIADD\.16x2 \w+, \w+, 0x0 ")
ONE_HALF_ADDED = re.compile(r"H(ADD|FMA)2\S* \w+, \w+\.H1_H1")
KERNEL = """.version 8.8
.target sm_90
.address_size 64
.visible .entry k(.param .u64 k_param_0) {{
.reg .b32 a, b, c, d, e, f, g, r; .reg .b16 low, high, x, y; .reg .b64 at, step; .reg .pred p;
ld.param.u64 at, [k_param_0]; mov.u32 r, %tid.x; mul.wide.u32 step, r, 16; add.s64 at, at, step;
ld.global.v4.b32 {{a, b, c, d}}, [at];
{}
st.global.b32 [at], r;
ret;
}}
"""
CHAIN = "max.s32 f, c, e; max.s32 r, f, b;"
NARROWED = "cvt.rn.f16.f32 x, a;"
PACKED = "cvt.u16.u32 high, b; mov.b32 r, {low, high};"
LOW_HALF = "add.s16x2 f, a, e; mov.b32 {low, high}, f; cvt.u32.u16 r, low;"


def machine_code(file):
    command = [TOOLS / "cuobjdump", "-sass", file]
    listing = subprocess.run(command, env={"PATH": str(TOOLS)}, capture_output=True, text=True, check=True).stdout
    return "\n".join(re.findall(r"\*/\s+([^/]*;)", listing.replace(".reuse", "")))


@pytest.fixture
def assemble(tmp_path):
    """With CUDA 12's ptxas, as it is and then with the remedies."""
    toolchain = cuda_toolchain(find_cell("sm90-cu12"))

    def assemble(body):
        for ptx in (KERNEL.format(body), with_remedies(KERNEL.format(body), toolchain)):
            (tmp_path / "k.ptx").write_text(ptx)
            subprocess.run([toolchain.tool("ptxas"), "-arch=sm_90", "k.ptx", "-o", "k.cubin"], cwd=tmp_path, check=True)
            yield machine_code(tmp_path / "k.cubin")

    return assemble


@pytest.mark.parametrize(
    "body",
    [
        f"neg.s32 e, a; {CHAIN}",
        f"sub.s32 e, 0, a; {CHAIN}",
        f"mul.lo.s32 e, a, -1; {CHAIN}",
        f"add.s32 g, a, d; sub.s32 e, d, g; {CHAIN}",
        f"sub.s32 g, 5, a; add.s32 e, g, -5; {CHAIN}",
        "neg.s32 e, a; min.s32 f, c, e; min.s32 r, f, b;",
        "neg.s32 e, a; max.s32 f, c, e; max.s32.relu r, f, b;",
        "neg.s32 e, a; setp.le.s32 p, e, c; selp.s32 f, c, e, p; max.s32 r, f, b;",
        "mov.b32 {x, y}, a; cvt.u16.u32 y, b; neg.s16 low, x; max.s16 x, x, low; max.s16 x, x, y; cvt.s32.s16 r, x;",
    ],
)
def test_a_negation_that_ptxas_drops_is_kept(assemble, body):
    plain, remedied = assemble(body)
    assert "-R" not in plain
    assert "-R" in remedied


@pytest.mark.parametrize(
    "constant", ["mov.b32 e, 0x30005;", "mov.b32 {x, y}, b; mov.b16 x, 7; mov.b32 e, {x, y};", "add.s32 e, 2, 3;"]
)
def test_a_packed_constant_that_ptxas_drops_is_kept(assemble, constant):
    plain, remedied = assemble(constant + LOW_HALF)
    assert LOST_CONSTANT.search(plain)
    assert re.search(r"VIADD\.16x2 \w+, \w+, U?R\d", remedied)


@pytest.mark.parametrize(
    "body",
    [
        f"{NARROWED} and.b16 low, x, 0x3a5; {PACKED}",
        f"{NARROWED} mov.b16 y, 0x3a5; and.b16 low, y, x; {PACKED}",
        f"{NARROWED} and.b16 x, x, 0x7fff; and.b16 low, x, 0x3a5; {PACKED}",
        f"{NARROWED} cvt.u32.u16 e, x; and.b32 e, e, 0x3a5; bfi.b32 r, b, e, 16, 16;",
        f"{NARROWED} and.b16 low, x, 0x3a5; cvt.u16.u32 high, b; st.global.v2.b16 [at + 64], {{low, high}};",
        f"cvt.rn.relu.f16.f32 x, a; cvt.u16.u32 y, c; mul.lo.s16 y, y, 0x3a5; and.b16 low, x, y; {PACKED}",
        f"cvt.rz.bf16.f32 x, a; and.b16 low, x, 0x3a5; {PACKED}",
        f"cvt.rn.satfinite.e4m3x2.f32 x, a, c; and.b16 low, x, 0x3a5; {PACKED}",
    ],
)
def test_a_mask_that_ptxas_drops_is_kept(assemble, body):
    plain, remedied = assemble(body)
    assert "0x3a5" not in plain
    assert "0x3a5" in remedied


@pytest.mark.parametrize(
    "cut", ["cvt.u32.u64 e, step;", "mov.b64 {f, e}, step;", "mov.b64 {f, g}, step; mov.b32 e, f;"]
)
@pytest.mark.parametrize("atomic", ["atom.add.noftz.f16x2 r, [at], e;", "red.shared.add.noftz.bf16x2 [a], e;"])
def test_a_pair_that_ptxas_takes_apart_is_added_whole(assemble, cut, atomic):
    plain, remedied = assemble(f"ld.global.u64 step, [at+16]; {cut} {atomic}")
    assert ONE_HALF_ADDED.search(plain)
    assert not ONE_HALF_ADDED.search(remedied)


@pytest.mark.parametrize(
    "body",
    [
        "atom.add.noftz.f16x2 r, [at], a;",
        "cvt.u32.u64 e, step; atom.global.add.noftz.f16x2 r, [at], e;",
        f"{NARROWED} and.b16 low, x, 0x3a5; cvt.u32.u16 r, low;",
        f"{NARROWED} cvt.u16.u32 y, c; and.b16 low, y, 0x3a5; {PACKED}",
        f"mov.b32 e, a; {CHAIN}",
        f"abs.s32 e, a; {CHAIN}",
        f"ld.global.b32 g, [at + 64]; sub.s32 e, a, g; {CHAIN}",
        "neg.s32 e, a; max.s32 r, e, b;",
        "neg.s32 e, a; max.s32 f, e, c; min.s32 r, f, b;",
        "neg.s32 e, a; max.u32 f, e, c; max.u32 r, f, b;",
        f"mov.b32 e, 0; ld.global.b32 e, [at + 64]; {LOW_HALF}",
        f"// neg.s32 e, a;\nmov.b32 e, a; {CHAIN}",
    ],
)
def test_code_that_no_fault_touches_is_left_alone(body):
    ptx = KERNEL.format(body)
    assert with_remedies(ptx, cuda_toolchain(find_cell("sm90-cu12"))) == ptx


def lowerings(manifest):
    return {variant.label: {each.name for each in variant.lowerings} for variant in manifest.variants()}


@pytest.fixture
def faulty(tmp_path):
    return Project(shutil.copytree(FAULTY, tmp_path / "project"))


def test_every_kind_of_kernel_gets_the_remedies_on_hopper(faulty):
    manifest = faulty.built("sm90")
    files = {variant.label: variant.cubin for variant in manifest.variants() if not variant.tensor_cores}
    files |= {library.label: library.file for library in manifest.libraries()}
    for label, file in files.items():
        code = machine_code(Path(manifest.folder, file))
        assert not SAME_INPUT_TWICE.search(code), label
        assert not LOST_CONSTANT.search(code), label
        assert "-R" in code or label not in ("mixed", "library"), label
    (library,) = manifest.libraries("library")
    assert "$s_kept" in embedded_ptx(manifest.read(library.file, library.sha256))

    applied = lowerings(manifest)
    assert applied["largest"] == set()
    assert applied["scaled[KIND=e2m1, ALONG_K=True]"] == set()
    assert applied["scaled_by_older_triton[KIND=e2m1, ALONG_K=True]"] == {"smallest-scales"}
    for variant in manifest.variants("scaled_by_older_triton"):
        ptx = manifest.read(variant.ptx, variant.ptx_sha256).decode()
        assert PATTERNS["shifted-scales"](ptx)
        assert re.search(r"max\.u16(x2)?\s", ptx)


@pytest.mark.slow
def test_a_product_that_the_card_scales_itself_is_left_alone_unless_it_is_packed_across(faulty):
    applied = lowerings(faulty.built("sm120"))
    assert applied["scaled_by_older_triton[KIND=e2m1, ALONG_K=True]"] == set()
    assert applied["scaled_by_older_triton[KIND=e2m1, ALONG_K=False]"] == {"unpacked-products"}
    assert applied["scaled[KIND=e2m1, ALONG_K=False]"] == set()


def test_a_kernels_own_shift_gets_no_floor(project):
    source = (FAULTY / "faulty_kernels.py").read_text()
    source = source.replace(", result)\n\n\n@triton.jit\ndef product", ", result + own)\n\n\n@triton.jit\ndef product")
    own = "    own = (tl.load(left + whole).to(tl.int16) << 7).to(tl.bfloat16, bitcast=True)\n"
    signature = 'left = "*u8", left_scales = "*u8", right = "*u8", right_scales = "*u8", out = "*fp32"'
    table = f'[triton.scaled]\nfunction = "kernels:scaled"\ntriton = "3.7"\nsignature = {{ {signature} }}\n'
    table += 'constants = { KIND = "e4m3", ALONG_K = true }'

    def floors(own):
        project.write(table, kernels_py=source.replace("    a_scales, b_scales =", f"{own}    a_scales, b_scales ="))
        (variant,) = (manifest := project.built("sm90")).variants()
        return len(re.findall(rb"max\.u16", manifest.read(variant.ptx, variant.ptx_sha256)))

    assert floors(own) == floors(own.replace("<< 7", "+ 7")) > 0


def test_constant_scales_of_0_are_not_folded_into_zeros(project):
    source = """
    @triton.jit
    def scaled(left, right, out):
        at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
        scales = tl.zeros((64, 2), tl.uint8)
        tl.store(out + at, tl.dot_scaled(tl.load(left + at), scales, "e4m3", tl.load(right + at), None, "e4m3"))
    """
    table = """
    [triton.scaled]
    function = "kernels:scaled"
    triton = "3.7"
    signature = { left = "*u8", right = "*u8", out = "*fp32" }
    """
    (variant,) = (manifest := project.write(table, kernels_py=source).built("sm90")).variants()
    assert lowerings(manifest) == {"scaled": {"smallest-scales"}}
    assert re.search(rb"mov\.b(16|32)\s+%\w+, (0x0040|64|4194368);", manifest.read(variant.ptx, variant.ptx_sha256))


def test_a_triton_that_is_too_old_for_a_remedy_loses_just_the_kernels_that_need_it():
    assert "known fault smallest-scale-dropped" in why_unremedied(arch_for(90), Version(3, 4), "%1 = tt.dot_scaled")
    assert why_unremedied(arch_for(90), Version(3, 4), "%1 = tt.dot %a") is None
    assert why_unremedied(arch_for(90), Version(3, 6), "%1 = tt.dot_scaled") is None


def test_every_ptxas_13_gets_the_safe_allocator_and_needs_no_remedy(project, monkeypatch):
    table = """
    [triton.largest]
    function = "kernels:extrema"
    triton = "3.6"
    signature = { left = "*i32", right = "*i32", out = "*i32" }
    constants = { FORM = "least" }
    [kernel.mixed]
    source = "faulty.cu"
    function = "mixed"
    arch-specific = true
    block = 128
    signature = { a = "*i32", b = "*i32", c = "*i32", largest = "*i32", sums = "*i32" }
    [cuda.library]
    sources = ["faulty.cu"]
    """
    sources = {"kernels_py": "faulty_kernels.py", "faulty_cu": "faulty.cu"}
    project.write(table, **{name: (FAULTY / file).read_text() for name, file in sources.items()})
    commands = []
    run = Children.run

    def noting(children, command, **options):
        commands.append(" ".join(map(str, command)))
        return run(children, command, **options)

    monkeypatch.setattr(Children, "run", noting)
    monkeypatch.setenv("STRATA_BUILD_STORE", str(project.folder / "store"))
    manifest = project.built("sm90", cuda=13)
    calls = [command for command in commands if "bin/ptxas " in command]
    assert [command.count("--regAllocOptLevel=2") for command in calls] == [1, 1, 1]
    for variant in manifest.variants():
        assert b"$s_kept" not in manifest.read(variant.ptx, variant.ptx_sha256)
