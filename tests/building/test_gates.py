import json

from strata_kernels.audit.inspection import find_problems
from strata_kernels.lowering.gates import why_too_large
from strata_matrix import arch_for
from support.sources import COPY, COPY_TOML, PRODUCT, product_toml

SMALL = "{ M = 32, K = 32 }"
# A gather holds all of its source in shared memory, which no fitting changes.
GATHER = COPY.replace("tl.load(source + at, at < n)", "tl.gather(tl.load(source + at), at ^ 129, 0)")
NEWER = COPY.replace("< n), at", '< n) + tl.inline_asm_elementwise(ASM, "=r,r", [at], tl.int32, False, 1), at')


def test_a_tile_that_is_too_large_fails_and_leaves_earlier_wheels_whole(project):
    toml = COPY_TOML.replace("constants = { BLOCK = [64] }", "configs = [{ BLOCK = 32768, num_warps = 16 }]")
    (variant,) = project.write(toml.replace("fp16", "fp32"), kernels_py=GATHER).built("sm90").variants()
    assert variant.target == "sm_90a"
    assert variant.shared == 131072
    earlier = {wheel: wheel.read_bytes() for wheel in project.dist.iterdir()}
    message = project.refused("sm86,sm90", 1)
    assert "copy does not fit sm86" in message
    assert "131072 bytes of shared memory, and the limit is 101376. See kernels.py:" in message
    assert "The oldest arch that it builds for is sm90. It fits with BLOCK=16384. Add a smaller" in message
    assert {wheel: wheel.read_bytes() for wheel in project.dist.iterdir()} == earlier


def test_a_config_that_spills_loses_to_one_that_does_not(project):
    tight = "{{ M = 128, K = 16, num_stages = 1, maxnreg = {} }}".format
    project.write(product_toml(f"{tight(24)}, {SMALL}"), kernels_py=PRODUCT)
    assert project.built("sm80").variants()[0].config["M"] == 32
    assert "spills" not in project.warnings
    project.write(product_toml(f"{tight(24)}, {tight(64)}"))
    (variant,) = project.built("sm80").variants()
    assert variant.config["maxnreg"] == 64
    assert variant.registers == 64
    assert f"spills up to {variant.spills} bytes per thread" in project.warnings


def test_a_compiler_that_aborts_costs_one_variant(project):
    project.write(product_toml(SMALL, more='triton = "3.2"') + COPY_TOML, kernels_py=PRODUCT + COPY)
    result = project.build("sm60")
    assert result.status == 1
    assert "1 failure" in result.err
    assert "Triton 3.2, which aborted (SIGABRT)" in result.err


def test_an_instruction_that_has_no_lowering_is_named_in_a_few_lines(project):
    project.write(COPY_TOML, kernels_py=NEWER.replace("ASM", '"match.any.sync.b32 $0, $1, -1;"'))
    assert project.built("sm75").variants()
    message = project.refused("sm61", 1)
    assert all(words in message for words in ("copy[BLOCK=64]", "uses match.any.sync.b32", "sm70"))
    assert len(message.splitlines()) <= 3

    project.write(COPY_TOML + 'min-arch = "sm70"')
    assert project.built("sm61").kernel("copy").left_out == "it needs sm70 or later"


def test_all_failures_are_reported_together(project):
    toml = COPY_TOML.replace("[64]", "[64, 65, 67]") + '[cuda.broken]\nsources = ["broken.cu"]'
    message = project.write(toml, kernels_py=COPY, broken_cu="not C++").refused("sm80", 1)
    assert all(
        words in message for words in ("3 failures", "BLOCK=65", "BLOCK=67", "broken.cu(1)", "tl.arange(0, BLOCK)")
    )


def test_a_compile_past_the_time_limit(project):
    endless = "@triton.constexpr_function\ndef forever(n):\n    while n:\n        pass\n"
    project.write(COPY_TOML, kernels_py=endless + COPY.replace("(0, BLOCK)", "(0, forever(BLOCK))"))
    assert "time limit of 6 s" in project.refused("sm80", 1, "--timeout", 6)


def test_registers_threads_and_tensor_memory():
    turing, blackwell = arch_for(75), arch_for(100)
    assert why_too_large(turing, shared=65536, threads=256, registers=255) is None
    assert "129 registers for each of 512 threads" in why_too_large(turing, shared=0, threads=512, registers=129)
    assert "2048 threads" in why_too_large(turing, shared=0, threads=2048)
    assert "1024 columns" in why_too_large(blackwell, shared=0, columns=1024)


def test_the_manifest_is_plain_json_with_each_variants_figures(project):
    manifest = project.write(COPY_TOML + "general = true", kernels_py=COPY).built("sm120", cuda=13)
    with open(f"{manifest.folder}/manifest.json") as file:
        document = json.load(file)
    special, general = document["variants"]
    assert document["format"] == 3
    assert special["target"] == "sm_120a"
    assert special["driver_floor"] == "13.0"
    assert special["spills"] == 0
    assert not special["general"]
    assert general["general"]
    assert general["signature"]["source"] == "*fp16"
    assert special["registers"] > 0
    assert manifest.read(special["cubin"], special["sha256"]).startswith(b"\x7fELF")


def test_inspection_finds_another_archs_image(project):
    project.write(COPY_TOML, kernels_py=COPY)
    turing, ampere = project.built("sm75"), project.built("sm80")
    with open(f"{turing.folder}/{turing.variants()[0].cubin}", "wb") as file:
        file.write(ampere.read(ampere.variants()[0].cubin, ampere.variants()[0].sha256))
    assert "does not match its hash" in str(find_problems(turing.folder)[0])
