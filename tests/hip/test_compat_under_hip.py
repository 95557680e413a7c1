"""strata/compat.cuh, compiled for AMD's GPUs. Nothing here runs on one."""

import os
import re
import subprocess
from pathlib import Path

import pytest

INCLUDE = Path(__file__).parents[2] / "buildtools/strata_build/include"
SOURCE = """
#include <strata/compat.cuh>
static_assert(strata::shared_limit == 65536 && strata::default_shared_limit == 65536 && strata::arch == 0, "");
__global__ void kernel(volatile int* p) {
  __shared__ volatile char tile[strata::shared_limit];
  tile[p[4]] = 1;
  p[0] = strata::dp4a(p[1], p[2], p[3]);
  while (!p[0]) strata::spin_pause(p[1]);
}
int on_the_host() { return strata::dp4a(1, 2, 3); }
"""


@pytest.mark.parametrize(
    ("target", "dot"),
    [("gfx900", None), ("gfx906", "v_dot4_i32_i8"), ("gfx90a", "v_dot4c_i32_i8"), ("gfx1030", "v_dot4c_i32_i8")],
)
def test_it_takes_amds_own_forms(target, dot, tmp_path):
    (tmp_path / "both.hip").write_text(SOURCE)
    command = ["hipcc", f"--offload-arch={target}", f"-I{INCLUDE}", "-O2", "-Wall", "--save-temps", "-c", "both.hip"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"HIP_PLATFORM": "amd"}, check=True)
    code = next(tmp_path.glob(f"*-{target}.s")).read_text()
    assert re.findall(r"v_dot4c?_i32_i8", code) == ([dot] if dot else [])
    assert "s_sleep 1" in code
    assert ".amdhsa_group_segment_fixed_size 65536" in code
