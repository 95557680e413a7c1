"""What no wheel holds is compiled by the one driver, and what that cannot take still reaches Triton."""

import os
import pickle
import re
import sys
from pathlib import Path

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.errors import OutOfResources, PTXASError

import strata_kernels
from strata_build.toolchains import cuda_toolchain
from strata_build.toolchains.compilers import LockedPython
from strata_build.toolchains.components import Component
from strata_kernels import MissError, MissWarning, UnsupportedError
from strata_kernels.interop.triton.arithmetic import instructions_of
from strata_matrix import BUILD_PLATFORM
from support.sources import COPY, COPY_TOML, PRODUCT, product_toml
from support.standin import Tensor

pytestmark = pytest.mark.isolated
HALF = Tensor("float16")
INTEGERS = Tensor("int32")
BUMP = {"x": "*fp32", "n": "i32", "BLOCK": "constexpr"}


def plain_launches():
    """Takes the place of Triton's JIT from here on."""
    reached = []
    strata_kernels.activation.server._server.triton_launch = lambda kernel, **kwargs: reached.append(kwargs)
    return reached


def test_a_product_gets_turings_tensor_cores_and_every_stage(start, machine, compiles, tmp_path):
    kernels = start(75)
    for _ in range(3):
        handle = kernels.product[(2,)](Tensor("bfloat16"), Tensor("bfloat16"), Tensor(), 5, M=32, K=32)
    assert "mma.sync.aligned.m16n8k8" in handle.asm["ptx"]
    assert set(handle.asm) == {"source", "ttir", "ttgir", "llir", "ptx", "cubin"}
    assert "HMMA" in handle.asm["sass"]
    assert "nvidia_mma" in handle.asm["ttgir"]
    assert [call.grid for call in machine.calls("launch")] == [[2, 1, 1]] * 3
    assert len(compiles()) == 1
    assert not (tmp_path / "triton").exists()


@pytest.mark.parametrize("size", [32, 512])
def test_an_atomic_runs_on_pascal(start, machine, size):
    handle = start(60).count[(1,)](INTEGERS, INTEGERS, size)
    assert "membar.gl" in handle.asm["ptx"]
    assert machine.calls("load")[0].target == 60


@pytest.mark.parametrize("arch", [60, 75, 86, 90, 120])
def test_a_kernel_that_needs_nothing_gets_plain_tritons_code(start, arch):
    kernels = start(arch)
    handle = kernels.bump.warmup(Tensor(), 7, 128, grid=None)
    strata_kernels.deactivate()
    source = ASTSource(kernels.bump, BUMP, {"BLOCK": 128}, {(0,): [["tt.divisibility", 16]]})
    plain = triton.compile(source, GPUTarget("cuda", arch, 32))
    assert type(plain) is not type(handle)
    assert instructions_of(handle.asm["ptx"]) == instructions_of(plain.asm["ptx"])
    assert machine_code(handle.asm["cubin"]) == machine_code(plain.asm["cubin"])


def machine_code(cubin):
    import io

    from elftools.elf.elffile import ELFFile

    return ELFFile(io.BytesIO(cubin)).get_section_by_name(".text.bump").data()


@pytest.mark.parametrize(("arch", "element"), [("sm75", "bf16"), ("sm61", "fp16"), ("sm90", "fp16")])
def test_a_live_image_has_the_bytes_of_a_built_one(start, project, arch, element):
    manifest = project.write(product_toml("{ M = 64, K = 32 }", element), kernels_py=PRODUCT).built(arch)
    (built,) = manifest.variants()
    ptxas = str(cuda_toolchain(manifest.cell).tool("ptxas"))
    kernels = start(int(arch[2:]), TRITON_PTXAS_PATH=ptxas, TRITON_PTXAS_BLACKWELL_PATH=ptxas)
    operand = Tensor({"bf16": "bfloat16", "fp16": "float16"}[element])
    handle = kernels.product[(1,)](operand, operand, Tensor(), 5, M=64, K=32)
    assert handle.asm["ptx"].encode() == manifest.read(built.ptx, built.ptx_sha256)
    assert handle.asm["cubin"] == manifest.read(built.cubin, built.sha256)


def test_an_assertion_names_its_kernel_and_nothing_of_the_compile(start):
    ptx = start(75).bump[(1,)](Tensor(), 7, 128, debug=True).asm["ptx"]
    texts = [bytes(map(int, found.split(","))) for found in re.findall(r"= \{([\d, ]+)\}", ptx)]
    assert b"bump" in texts
    assert not [text for text in texts if b"/" in text]


def test_each_gpu_gets_its_own_code(start, machine):
    kernels = start(61, 86)
    for device in (0, 1):
        kernels.bump[(1,)](Tensor(device=device), 7, 128)
    assert [(call.device, call.target) for call in machine.calls("load")] == [(0, 61), (1, 86)]


def test_a_replay_runs_the_old_cards_ptx(start, machine):
    handle = start(90, STRATA_KERNELS_AS="sm61").count[(1,)](INTEGERS, INTEGERS, 32)
    assert ".target sm_61" in handle.asm["ptx"]
    assert machine.calls("load")[0].target == 90


def test_a_changed_global_is_compiled_again(start):
    kernels = start(75)
    before = kernels.bump[(1,)](Tensor(), 7, 128).asm["ptx"]
    kernels.STEP = triton.language.constexpr(2)
    after = kernels.bump[(1,)](Tensor(), 7, 128).asm["ptx"]
    assert "0f3F800000" in before
    assert "0f40000000" in after


def test_a_constexpr_of_any_class_is_compiled_live_and_told_from_its_like(start):
    kernels = start(75)

    class Settings:
        def __init__(self, factor):
            self.factor = factor

    codes = [kernels.scaled[(1,)](Tensor(), Settings(factor)).asm["ptx"] for factor in (3.0, 5.0)]
    assert "0f40400000" in codes[0]
    assert "0f40A00000" in codes[1]


def test_heuristics_and_tritons_hooks_are_called(start, machine):
    kernels = start(60)
    seen = []
    triton.knobs.runtime.jit_post_compile_hook = lambda **about: seen.append(about["fn"].name)
    triton.knobs.runtime.kernel_load_end_hook.add(lambda module, function, name, *_: seen.append(f"loaded {name}"))
    sized = triton.heuristics({"BLOCK": lambda given: 64})(kernels.count)
    assert "membar.gl" in sized[(1,)](INTEGERS, INTEGERS, num_ctas=2).asm["ptx"]
    assert seen == ["count", "loaded count"]
    assert machine.last.name == "count"


def test_a_wrapper_that_came_before_activation_sees_each_real_launch_and_no_other(start):
    kernels = start(60, activate=False)
    own = triton.JITFunction.run
    seen = []
    triton.JITFunction.run = lambda kernel, *args, **kwargs: seen.append(kwargs["bins"]) or own(kernel, *args, **kwargs)
    strata_kernels.activate()
    for _ in range(2):
        assert "membar.gl" in kernels.count[(1,)](INTEGERS, INTEGERS, 32).asm["ptx"]
    assert seen == [INTEGERS] * 2


def test_a_direct_compile_is_lowered_and_launches_where_it_is_first_used(start, machine):
    kernels = start(60)
    source = ASTSource(kernels.count, {"values": "*i32", "bins": "*i32"}, {"BLOCK": 64})
    handle = triton.compile(source, options={"num_warps": 2})
    assert "membar.gl" in handle.asm["ptx"]
    assert handle.metadata.num_warps == 2
    assert handle.src is source
    assert machine.calls("load") == []
    handle[(3, 1, 1)](INTEGERS, Tensor("int32", 0x2004))
    assert machine.last.grid == [3, 1, 1]
    assert machine.last.parameters[1] == "0420000000000000"


def test_direct_compiles_that_differ_only_in_an_attribute_get_their_own_code(start):
    kernels = start(75)
    attributes = [{(0,): [["tt.divisibility", each]], (1,): [["tt.divisibility", 16]]} for each in (4, 8)]
    codes = [triton.compile(ASTSource(kernels.bump, BUMP, {"BLOCK": 512}, each)).asm["ptx"] for each in attributes]
    assert ["ld.global.v2" in code for code in codes] == [False, True]


def test_a_compile_for_another_gpu_or_with_other_options_is_tritons_own(start, compiles):
    source = ASTSource(start(75).bump, BUMP, {"BLOCK": 128})
    others = [triton.compile(source, GPUTarget("cuda", 80, 32)), triton.compile(source, options={"ptx_version": 81})]
    assert [type(each) for each in others] == [triton.compiler.CompiledKernel] * 2
    assert ".version 8.1" in others[1].asm["ptx"]
    assert compiles() == []


@pytest.mark.parametrize(
    ("options", "env"),
    [
        ({"extern_libs": {"own": "own.bc"}}, {}),
        ({"ir_override": "own.ptx"}, {}),
        ({}, {"TRITON_KERNEL_DUMP": "1"}),
        ({}, {"TRITON_KERNEL_OVERRIDE": "1"}),
        ({}, {"TRITON_DISABLE_LINE_INFO": "0"}),
        ({}, {"STRATA_KERNELS_LIVE": "0"}),
    ],
)
def test_what_the_driver_cannot_take_goes_to_plain_triton(start, compiles, options, env):
    kernels = start(75, **env)
    reached = plain_launches()
    kernels.bump[(1,)](Tensor(), 7, 128, **options)
    assert len(reached) == 1
    assert reached[0].items() >= options.items()
    assert compiles() == []


def test_tensors_on_two_gpus_are_left_to_triton_and_one_on_the_host_is_its_error(start):
    kernels = start(75, 75)
    reached = plain_launches()
    kernels.count[(1,)](INTEGERS, Tensor("int32", device=1), 32)
    assert len(reached) == 1
    with pytest.raises(ValueError, match="bins has no memory on a GPU"):
        kernels.count[(1,)](INTEGERS, Tensor("int32", device=None), 32)


def test_an_error_in_the_kernel_is_tritons_own(start):
    with pytest.raises(triton.compiler.errors.CompileTimeAssertionFailure, match="BLOCK > 16"):
        start(75).checked[(1,)](Tensor(), 16)


def test_a_refusal_is_short_and_names_the_line_and_the_oldest_arch_that_works(start, folder):
    kernels = start(61)
    for _ in range(2):
        with pytest.raises(UnsupportedError) as refused:
            kernels.by_assembly[(1,)](INTEGERS, "redux.sync.add.s32 $0, $1, 0xffffffff;")
    cause, place, way_out = str(refused.value).splitlines()
    assert cause.endswith("cannot run on sm61: it uses redux.sync.add.s32, which this arch lacks.")
    assert re.match(rf"  {re.escape(str(folder))}/live_kernels.py:\d+: result = tl.inline_asm", place)
    assert way_out == "The oldest arch that it compiles for is sm80."
    assert isinstance(refused.value, PTXASError)
    assert str(pickle.loads(pickle.dumps(refused.value))) == str(refused.value)


def test_a_tile_that_is_too_large_fails_where_and_as_it_does_in_triton(start, machine):
    kernels = start(75)
    handle = kernels.shuffle.warmup(Tensor(), INTEGERS, 32768, num_warps=32, grid=None)
    assert handle.metadata.shared == 131072
    for launch in (handle._init_handles, lambda: kernels.shuffle[(1,)](Tensor(), INTEGERS, 32768, num_warps=32)):
        with pytest.raises(OutOfResources, match=r"(?s)shuffled = tl.gather.*compiles for is sm80") as refused:
            launch()
        assert refused.value.required == 131072
        assert refused.value.limit == 65536
    assert machine.calls("launch") == []


def test_too_many_threads_are_out_of_resources_as_in_triton(start):
    with pytest.raises(OutOfResources, match="needs 4096 threads") as refused:
        start(75).bump[(1,)](Tensor(), 7, 4096, num_warps=128)
    assert refused.value.name == "threads"
    assert refused.value.required == 4096


def test_a_value_beyond_its_annotation_wraps_as_in_triton(start, machine):
    kernels = start(75)
    kernels.annotated[(1,)](INTEGERS, True, 5, 7)
    assert machine.last.parameters[1:4] == ["01", "05", "07000000"]
    kernels.annotated[(1,)](INTEGERS, 3, 200, -2)
    assert machine.last.parameters[1:4] == ["03", "c8", "feffffff"]


def test_a_constant_that_only_the_grid_reads_is_compiled_for_once(start, machine, compiles):
    kernel = start(75).for_each_block
    tuned = triton.autotune([triton.Config({"BLOCKS": 9}, num_warps=warps) for warps in (4, 4)], key=[])(kernel)
    for launched, given in [(kernel, [3]), (kernel, [5]), (tuned, []), (tuned, [])]:
        launched[lambda meta: (meta["BLOCKS"],)](Tensor(), *given)
    assert [call.grid[0] for call in machine.calls("launch")] == [3, 5, 9, 9]
    assert len(compiles()) == 1


def test_a_compiler_that_dies_is_an_error_and_is_not_remembered(start, tmp_path):
    real = Path(triton.__file__).parent / "backends/nvidia/bin/ptxas"
    flaky = tmp_path / "ptxas"
    once = tmp_path / "has died"
    flaky.write_text(
        f'#!/bin/sh\n[ "$1" = --version ] || [ -e "{once}" ] || {{ : > "{once}"; kill -9 $$; }}\nexec {real} "$@"'
    )
    flaky.chmod(0o755)
    kernels = start(75, TRITON_PTXAS_PATH=str(flaky))
    with pytest.raises(strata_kernels.StrataError, match=r"out of memory\. Lower STRATA_KERNELS_JOBS"):
        kernels.bump[(1,)](Tensor(), 7, 128)
    assert kernels.bump[(1,)](Tensor(), 7, 128).name == "bump"


def test_volta_runs_without_its_older_back_end_and_says_so_once(start, caplog):
    kernels = start(70)
    handles = [kernels.product[(1,)](HALF, HALF, Tensor(), 5, M=side, K=16) for side in (16, 32)]
    assert ["mma." in handle.asm["ptx"] for handle in handles] == [False, False]
    (message,) = (each for each in caplog.messages if "tensor cores" in each)
    assert "triton==3.2.*" in message
    assert "STRATA_KERNELS_VOLTA_TRITON" in message


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 14), reason="Triton 3.2 has no build for it")
def test_volta_gets_its_tensor_cores_from_an_older_triton_beside_the_programs(start, tmp_path):
    own = Component("triton-3.2-python{}.{}".format(*sys.version_info), BUILD_PLATFORM)
    older = (own if own.is_locked else LockedPython(BUILD_PLATFORM).triton("3.2")).install()
    kernels = start(70, STRATA_KERNELS_VOLTA_TRITON=str(older))
    assert "mma.sync.aligned.m8n8k4" in kernels.product[(1,)](HALF, HALF, Tensor(), 5, M=32, K=16).asm["ptx"]


def test_where_no_helper_can_start_triton_compiles_and_that_is_said(start, monkeypatch, caplog):
    kernels = start(75)
    reached = plain_launches()
    monkeypatch.setattr(sys, "executable", "/nowhere/python")
    for block in (64, 128):
        kernels.bump[(1,)](Tensor(), 7, block)
    assert len(reached) == 2
    assert caplog.text.count("/nowhere/python could not be started") == 1


def test_activation_works_after_the_imports_and_can_be_undone(start, machine):
    kernels = start(60, activate=False)
    own = triton.compile, triton.JITFunction.run
    strata_kernels.activate()
    assert "membar.gl" in kernels.count[(1,)](INTEGERS, INTEGERS, 32).asm["ptx"]
    strata_kernels.deactivate()
    assert (triton.compile, triton.JITFunction.run) == own


def test_a_forked_process_compiles_with_helpers_of_its_own(start):
    kernels = start(75)
    kernels.bump[(1,)](Tensor(), 7, 128)
    if not (child := os.fork()):
        try:
            kernels.bump[(1,)](Tensor(), 7, 256)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert kernels.bump[(1,)](Tensor(), 7, 512).name == "bump"


@pytest.fixture
def copying(project):
    """A wheel with one variant of `kernels:copy`, whose module has another kernel too."""
    project.write(COPY_TOML, kernels_py=COPY + COPY.replace("copy", "unrecorded")).built("sm75")

    def start():
        sys.path[:0] = [str(project.folder), str(project.site)]
        return __import__("kernels")

    return start


def test_installed_wheels_come_first(start, copying, compiles):
    library = copying()
    start(75)
    library.copy[(1,)](HALF, HALF, 7, 64)
    assert compiles() == []
    library.copy[(1,)](HALF, HALF, 7, 128)
    assert compiles() == ["copy[BLOCK=128]"]


def test_a_projects_miss_warns_and_is_an_error_whatever_the_cache_holds(start, copying, compiles):
    library = copying()
    kernels = start(75, activate=False)
    strata_kernels.activate("demo")
    with pytest.warns(MissWarning, match="BLOCK is 128"):
        library.copy[(1,)](HALF, HALF, 7, 128)
    with pytest.warns(MissWarning):
        kernels.bump[(1,)](Tensor(), 7, 128)
    assert len(compiles()) == 2
    strata_kernels.activate("demo", "error")
    for launch in (lambda: library.copy[(1,)](HALF, HALF, 7, 128), lambda: kernels.bump[(1,)](Tensor(), 7, 128)):
        with pytest.raises(MissError):
            launch()


def test_strictness_is_about_one_project_and_outlasts_a_later_call(start, copying, machine):
    library = copying()
    kernels = start(75, activate=False)
    strata_kernels.activate("demo", strict=True)
    strata_kernels.activate()
    library.copy[(1,)](HALF, HALF, 7, 64)
    kernels.bump[(1,)](Tensor(), 7, 128)
    for kernel, block in ((library.copy, 128), (library.unrecorded, 64)):
        with pytest.raises(MissError):
            kernel[(1,)](HALF, HALF, 7, block)
    assert [call.name for call in machine.calls("launch")] == ["copy", "bump"]
    with pytest.raises(strata_kernels.StrataError, match="name it"):
        strata_kernels.activate(strict=True)
