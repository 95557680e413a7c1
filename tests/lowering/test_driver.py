"""The compiler driver needs only Triton, a ptxas and a way to run the front end, and a hit never imports it."""

import importlib
import os
import subprocess
import sys

import pytest
import triton

from strata_build.toolchains import cuda_toolchain
from strata_kernels.format.entries import LaunchOptions
from strata_kernels.interop.device_queries import answer_as
from strata_kernels.interop.triton.front_end import bind_source
from strata_kernels.lowering.back_end import compile_job
from strata_kernels.lowering.driver import Refused, compile_variant
from strata_kernels.lowering.interface import Candidate, CompileRequest, Cubin, Releases
from strata_kernels.lowering.ptxas import read_resources
from strata_kernels.lowering.table import lower_ptx
from strata_kernels.runtime.driver import Device
from support.sources import COPY, COPY_TOML, PRODUCT, product_toml


class InProcess:
    """Compilers with no store, no worker and no build."""

    lower_ptx = staticmethod(lower_ptx)

    def __init__(self, cell, folder):
        cuda = cuda_toolchain(cell)
        self.ptxas = cuda.tool("ptxas")
        self.folder = folder
        self.releases = Releases(triton.__version__, None, cuda.version, cuda.ptxas_release)

    def run_back_end(self, job, *, older):
        return compile_job(job)

    def assemble(self, ptx, target, flags):
        (self.folder / "kernel.ptx").write_text(ptx)
        command = [self.ptxas, "-v", *flags, f"--gpu-name={target}", "kernel.ptx", "-o", "k.cubin"]
        report = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=True).stderr
        return Cubin((self.folder / "k.cubin").read_bytes(), **read_resources(report))


def compile_like(built, cell, project, **changes):
    sys.path.insert(0, str(project.folder))
    kernel = importlib.import_module("kernels").product
    answer_as(Device.typical(cell.arch))

    def front_end(constexprs, options):
        return bind_source(kernel, built.signature, constexprs, LaunchOptions(**options)).make_ir()

    candidate = Candidate(built.config | changes, front_end, ["M", "K"], built.source)
    request = CompileRequest(cell, built.kernel, built.label, built.constants, (candidate,))
    return compile_variant(request, InProcess(cell, project.folder))


@pytest.fixture
def turing(project):
    return project.write(product_toml("{ M = 32, K = 32 }", "bf16"), kernels_py=PRODUCT).built("sm75")


def test_these_tests_run_under_the_triton_that_was_asked_for(turing):
    (built,) = turing.variants()
    assert built.compiler.startswith(f"triton {os.environ.get('STRATA_EXPECT_TRITON', '3.7')}.")


@pytest.mark.isolated
def test_it_gives_the_bytes_of_a_build_with_none_of_the_builds_code(project, turing):
    (built,) = turing.variants()
    (image,) = compile_like(built, turing.cell, project).images
    assert "scaled-products" in [lowering.name for lowering in image.variant.lowerings]
    assert image.files[built.cubin] == turing.read(built.cubin, built.sha256)
    assert image.files[built.ptx] == turing.read(built.ptx, built.ptx_sha256)


@pytest.mark.isolated
def test_a_refusal_is_a_value(project, turing):
    (built,) = turing.variants()
    result = compile_like(built, turing.cell, project, num_warps=64)
    assert isinstance(result, Refused)
    assert [error.reason for _, error in result.reasons] == ["needs 2048 threads a block, and the limit is 1024"]


def test_a_hit_imports_none_of_it(project, machine):
    program = "import sys, torch, kernels\nx = torch.ones(64).half().cuda()\nkernels.copy[(1,)](x, x, 7, 64)\n"
    program += "print([name for name in sys.modules if name.startswith('strata_kernels.lowering')])"
    manifest = project.write(COPY_TOML, kernels_py=COPY, program_py=program).built("sm75")
    result = machine.serve(manifest, project.folder / "program.py")
    assert result.stdout == "[]\n", result.stderr
    assert machine.last.name == "copy"
