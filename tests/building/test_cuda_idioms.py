"""CUDA as people write it, and headers that change."""

import ctypes
import json
import re
import subprocess

import pytest

from building.test_cuda import TOML, opened
from strata_build.compilers.source_jobs import LocalCompiler
from strata_build.toolchains import cuda_toolchain
from support.projects import strata_build

HOST = '[cuda.lib]\nsources = ["lib.cpp"]\ninclude = ["first", "second"]'
GIVES_N = 'extern "C" int n() { return N; }'
HUNGRY = """
    DECLARED void hungry(volatile float* values) {
      float held[150];
      _Pragma("unroll") for (int i = 0; i < 150; ++i) held[i] = values[i];
      _Pragma("unroll") for (int i = 0; i < 150; ++i) values[i] = held[149 - i];
    }
"""


def test_a_device_function_in_another_file_needs_rdc(project):
    toml = '[cuda.lib]\nsources = ["a.cu", "b.cu"]\n'
    calling = "extern __device__ int seven();\n__global__ void store(int* x) { *x = seven(); }"
    project.write(toml, a_cu=calling, b_cu="__device__ int seven() { return 7; }")
    assert "Unresolved extern function" in project.refused("sm75", 1)
    manifest = project.write(toml + 'flags = ["-rdc=true"]').built("sm75")
    assert [block.kernel for block in manifest.blocks(manifest.libraries()[0])] == ["store(int*)"]


def test_nvidias_headers_need_no_library_at_run_time(project):
    headers = "#include <curand_kernel.h>\n#include <cusparse.h>\n#include <cuda/std/limits>\n"
    kernel = "__global__ void draw(float* x, curandStatePhilox4_32_10_t* state) { *x = curand_uniform(state); }"
    assert list(project.write(TOML, lib_cu=headers + kernel).built("sm75").libraries()[0].needed) == ["libcudart.so.12"]


@pytest.mark.parametrize("flags", ['host-flags = ["-march=native"]', 'flags = ["-Xcompiler", "-O2,-march=native"]'])
def test_code_for_the_builders_cpu_is_refused(project, flags):
    assert "-march=native compiles for the CPU" in project.write(TOML + flags, lib_cu="").refused("sm75", 2)


def test_a_kernels_largest_block_follows_from_cuobjdumps_count_of_its_registers(project):
    manifest = project.write(TOML, lib_cu=HUNGRY.replace("DECLARED", "__global__")).built("sm75")
    assert "with at most 384" in project.warnings
    library = f"{manifest.folder}/{manifest.libraries()[0].file}"
    usage = subprocess.check_output([cuda_toolchain(manifest.cell).tool("cuobjdump"), "-res-usage", library], text=True)
    (block,) = json.loads(strata_build("report", project.dist, "--json").out)["cells"][0]["kernels"][0]["variants"][0][
        "blocks"
    ]
    assert block["registers"] == int(re.search(r"REG:(\d+)", usage)[1])
    assert block["largest"] == 384
    assert re.search(r"384 +- +hungry", strata_build("report", project.dist, "--variants").out)


def test_a_kernel_whose_callee_takes_the_registers_of_its_declared_block_fails(project):
    toml = '[cuda.lib]\nsources = ["a.cu", "b.cu"]\nflags = ["-rdc=true"]'
    calling = "__device__ void hungry(volatile float*);\n"
    calling += "__global__ void __launch_bounds__(1024) wide(float* x) { hungry(x); }"
    message = project.write(toml, a_cu=calling, b_cu=HUNGRY.replace("DECLARED", "__device__")).refused("sm75", 1)
    assert "wide" in message
    assert re.search("declares blocks of 1024|max regcount", message)


@pytest.mark.parametrize(
    ("arch", "instruction", "advice"),
    [
        ("sm90", "wgmma.fence.sync.aligned", "set arch-specific = true"),
        ("sm75", "cp.async.wait_all", 'min-arch = "sm80"'),
    ],
)
def test_the_error_says_which_target_a_source_needs(project, arch, instruction, advice):
    project.write(TOML, lib_cu=f'__global__ void f() {{ asm volatile("{instruction};"); }}')
    assert advice in project.refused(arch, 1)


@pytest.mark.isolated
def test_a_header_that_is_saved_during_a_compile_is_in_the_next_build(project, tmp_path, monkeypatch):
    monkeypatch.setenv("STRATA_BUILD_STORE", str(tmp_path / "store"))  # or a second run would compile nothing
    project.write(HOST, lib_cpp=f'#include "n.h"\n{GIVES_N}', first__n_h="#define N 1", second__other_h="")
    real = LocalCompiler.compile

    def saving_meanwhile(self, job):
        entry = real(self, job)
        project.write(first__n_h="#define N 2")
        return entry

    monkeypatch.setattr(LocalCompiler, "compile", saving_meanwhile)
    assert [opened(project.built("sm75")).n() for _ in range(2)] == [1, 2]


@pytest.mark.isolated
def test_a_new_header_in_an_existing_subfolder_or_one_that_is_asked_after(project):
    source = "#include <sub/n.h>\n#if __has_include(<tuned.h>)\n#include <tuned.h>\n#endif\n" + GIVES_N
    for folder in ("first/sub", "second/sub"):
        (project.folder / folder).mkdir(parents=True)
    assert opened(project.write(HOST, lib_cpp=source, second__sub__n_h="#define N 1").built("sm75")).n() == 1
    assert opened(project.write(first__sub__n_h="#define N 2").built("sm75")).n() == 2
    assert opened(project.write(second__tuned_h="#undef N\n#define N 3").built("sm75")).n() == 3


@pytest.mark.isolated
def test_a_new_header_that_hides_one_of_the_compilers(project):
    project.write(HOST, lib_cpp=f"#include <climits>\n#define N CHAR_BIT\n{GIVES_N}", first__a_h="", second__b_h="")
    assert opened(project.built("sm75")).n() == ctypes.sizeof(ctypes.c_char) * 8
    assert opened(project.write(first__limits_h="#define CHAR_BIT 9").built("sm75")).n() == 9


LIBRARY = '[cuda.lib]\nsources = ["a.cu"]'
KERNEL = '[kernel.run]\nsource = "a.cu"\nsignature = { x = "*i32" }\nblock = 32'
PAIRS = "auto* pair = (__nv_bfloat162*)x; pair[0] = __hfma2(pair[0], pair[1], pair[2]);"
REDUCING = 'asm("redux.sync.add.s32 %0, %0, 0xffffffff;" : "+r"(x[0]));'


@pytest.mark.slow
@pytest.mark.parametrize(
    ("table", "body", "advice"),
    [
        (LIBRARY, PAIRS, 'it compiles for sm80. Set min-arch = "sm80"'),
        (KERNEL, PAIRS, 'it compiles for sm80. Set min-arch = "sm80"'),
        (KERNEL, REDUCING, 'it compiles for sm80. Set min-arch = "sm80"'),
        (LIBRARY, "x[0] = __shfl(x[0], 0);", "It needs an older arch: it compiles for sm61"),
        (KERNEL, "x[0] = 1", None),
    ],
    ids=["library", "kernel", "only ptxas refuses", "too new", "a slip"],
)
def test_a_source_that_fails_is_told_which_arch_compiles_it(project, table, body, advice):
    project.write(table, a_cu=f"#include <cuda_bf16.h>\n__global__ void run(int* x) {{ {body} }}")
    message = project.refused("sm75", 1)
    assert advice in message if advice else "compiles for" not in message
