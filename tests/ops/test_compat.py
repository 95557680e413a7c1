"""strata/compat.cuh, through the locked nvcc."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import strata_build
from strata_build.toolchains.compilers import cuda_toolchain
from strata_matrix import CELLS, find_cell
from support.ptx_kernels import simulate_ptx

pytestmark = pytest.mark.slow
INCLUDE = Path(strata_build.__file__).parent / "include"
PAIRS = """
#include <strata/compat.cuh>
extern "C" __global__ void our_dp4a(int* p) { p[0] = strata::dp4a(p[1], p[2], p[3]); }
extern "C" __global__ void our_pause(volatile int* p) { while (!p[0]) strata::spin_pause(p[1]); }
#if __CUDA_ARCH__ >= 610
extern "C" __global__ void their_dp4a(int* p) { p[0] = __dp4a(p[1], p[2], p[3]); }
#endif
#if __CUDA_ARCH__ >= 700
extern "C" __global__ void their_pause(volatile int* p) { while (!p[0]) __nanosleep(p[1]); }
#endif
static_assert(strata::shared_limit == STRATA_SHARED_LIMIT);
"""


def nvcc(cell, *arguments):
    toolchain = cuda_toolchain(cell)
    arch = cell.arch
    defines = f"-DSTRATA_ARCH={arch.number * 10}", f"-DSTRATA_SHARED_LIMIT={arch.shared_limit}"
    command = [*toolchain.nvcc_command(), "-std=c++17", f"-I{INCLUDE}", *defines, *arguments]
    result = subprocess.run(command, env=toolchain.env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def machine_code(cell, folder):
    """Each kernel's instructions with their encodings."""
    (folder / "pairs.cu").write_text(PAIRS)
    nvcc(cell, f"-arch=sm_{cell.arch.number}", "-cubin", folder / "pairs.cu", "-o", folder / "pairs.cubin")
    cuobjdump = cuda_toolchain(cell).tool("cuobjdump")
    listing = subprocess.check_output([cuobjdump, "-sass", folder / "pairs.cubin"], env={"PATH": cuobjdump.parent})
    sections = (section.partition("\n") for section in listing.decode().split("Function : ")[1:])
    return {name: "\n".join(re.findall(r".*/\* 0x.*", body)) for name, _, body in sections}


@pytest.mark.parametrize("cell", [cell for cell in CELLS if cell.cuda.major == 12], ids=str)
def test_it_is_the_intrinsic_where_there_is_one(cell, tmp_path):
    code = machine_code(cell, tmp_path)
    features = cell.arch.features
    if "dp4a" in features:
        assert "IDP" in code["our_dp4a"]
        assert code["our_dp4a"] == code["their_dp4a"]
    else:
        assert code["our_dp4a"].count("VMAD") == 4
    if "nanosleep" in features:
        assert "NANOSLEEP" in code["our_pause"]
        assert code["our_pause"] == code["their_pause"]
    else:
        assert "CLOCK" in code["our_pause"]


HALF_SUMS = """
#include <strata/compat.cuh>
#include <cuda_fp16.h>
#if OWN && defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
__device__ void atomicAdd(__half* address, __half) { *address = 7.0f; }
#endif
extern "C" __global__ void probe(__half* cells, __half* seen) {
  const int at = blockIdx.x * blockDim.x + threadIdx.x;
#if OWN
  atomicAdd(cells + at, __float2half(1));
#else
  seen[at] = atomicAdd(cells + 1 + at % 2, __float2half(1 + at % 2));
#endif
}
"""


@pytest.mark.parametrize("has_own", [False, True])
def test_pascal_adds_halves_atomically_unless_the_project_has_its_own(has_own, tmp_path):
    (tmp_path / "sums.cu").write_text(HALF_SUMS)
    options = f"-DOWN={int(has_own)}", "-arch=sm_60", "-ptx"
    nvcc(find_cell("sm60-cu12"), *options, tmp_path / "sums.cu", "-o", tmp_path / "sums.ptx")
    cells = np.zeros(256, np.float16)
    cells.view(np.uint16)[[0, 3]] = 0x7C01  # a NaN that any arithmetic would change
    seen = np.zeros(256, np.float16)
    simulate_ptx((tmp_path / "sums.ptx").read_text(), [cells, seen], arch=60, blocks=4, threads=64)
    if has_own:
        assert (cells == 7).all()
        return
    assert cells.view(np.uint16)[[0, 3]].tolist() == [0x7C01] * 2
    assert cells[1:3].tolist() == [128, 256]
    assert sorted(seen[::2]) == list(range(128))


@pytest.mark.parametrize("name", ["sm60-cu12", "sm75-cu12"])
def test_dp4a_is_exact_and_a_bounded_wait_ends(name, tmp_path):
    cell = find_cell(name)
    program = tmp_path / "compat_on_gpu"
    nvcc(cell, f"-arch=compute_{cell.arch.number}", Path(__file__).with_name("compat_on_gpu.cu"), "-o", program)
    result = subprocess.run([program], capture_output=True, text=True, timeout=60)
    if result.returncode == 77:
        pytest.skip(f"the host's dp4a is right; the rest needs a GPU: {result.stdout.strip()}")
    assert result.returncode == 0, result.stdout
