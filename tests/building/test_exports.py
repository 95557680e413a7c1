"""What a kernel's identity covers, and that its export compiles to what its source says."""

import subprocess

import pytest

from strata_build.toolchains import LockedPython
from strata_kernels.interop import source
from strata_matrix import CELLS
from support.sources import COPY_TOML, PRODUCT, product_toml

KERNEL = '''
import math
import helpers
from triton.language.extra.libdevice import exp
OFFSET = tl.constexpr(1111)
at = object()

@triton.constexpr_function
def log(n, base=2):
    return int(math.log(n, base))

@triton.jit
def copy(source, target, n, BLOCK: tl.constexpr):
    """Copies."""
    at = tl.arange(0, BLOCK) + OFFSET + helpers.SHIFT
    tl.store(target + at, helpers.bend(exp(tl.load(source + at).to(tl.float32))) + log(BLOCK))
'''
HELPERS = "SHIFT = tl.constexpr(0)\n@triton.jit\ndef bend(x):\n    return x * 3\n"


def variant(project):
    return project.built("sm80").variants()[0]


def test_moves_and_comments_change_nothing_and_recompile_nothing(project):
    before = variant(project.write(COPY_TOML, kernels_py=KERNEL, helpers_py=HELPERS))
    project.edit("kernels.py", "import math\n", "import math\n\n\n# Moved down.\nUNUSED = 1\n")
    project.edit("kernels.py", '"""Copies."""', '"""Says more."""  # and a comment')
    project.edit("helpers.py", "x * 3", "(x\n        * 3)")
    assert variant(project) == before
    assert "0 compiled, 1 cached" in project.warnings


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("kernels.py", "+ log", "- log"),
        ("kernels.py", "1111", "2222"),
        ("kernels.py", "base=2", "base=4"),
        ("kernels.py", "import exp", "import exp2 as exp"),
        ("helpers.py", "* 3", "* 5"),
        ("helpers.py", "constexpr(0)", "constexpr(8)"),
        ("helpers.py", "@triton.jit", "@triton.jit(noinline=False, debug=True)"),
    ],
)
def test_an_edit_anywhere_changes_the_identity(project, file, old, new):
    before = variant(project.write(COPY_TOML, kernels_py=KERNEL, helpers_py=HELPERS))
    project.edit(file, old, new)
    after = variant(project)
    assert after.source != before.source
    assert after.sha256 != before.sha256 or "debug" in new


def test_the_syntax_hashes_alike_on_another_python():
    text = 'def f(a, *, b: int = 1):\n    """Doc."""\n    return [f"{a:>{b}}x" for a in b[1:] if a is not None]\n'
    program = f"import sys; sys.path[:0] = {[source.__file__.rsplit('/', 3)[0]]!r}\n"
    program += f"from strata_kernels.interop.source import _Syntax; print(_Syntax({text!r}).text)"
    there = subprocess.check_output([*LockedPython(CELLS[0].platform).command(), "-B", "-c", program], text=True)
    assert there.strip() == source._Syntax(text).text


def test_the_old_triton_folds_constexpr_functions_and_passes_over_dead_branches(project):
    helpers = """
from triton.language import gather

@triton.constexpr_function
def arch_number(scale):
    return triton.runtime.driver.active.get_current_target().arch * scale

@triton.constexpr_function
def modern():
    return triton.runtime.driver.active.get_current_target().arch >= 90
"""
    branch = "    if modern():\n        total = gather(total, total, 0)\n    tl.store(out + arch_number(1000) + side"
    manifest = project.write(
        product_toml("{ M = 32, K = 32 }"), kernels_py=helpers + PRODUCT.replace("    tl.store(out + side", branch)
    ).built("sm75")
    (built,) = manifest.variants()
    assert built.tensor_cores
    assert b"300000" in manifest.read(built.ptx, built.ptx_sha256)  # 75,000 floats, in bytes


def test_tritons_own_question_about_the_target_is_answered_for_each_arch(project):
    asking = "(7777 if tl.target_info.cuda_capability_geq(9, 0) else 3333)"
    project.write(COPY_TOML, kernels_py=KERNEL.replace("OFFSET + helpers", f"{asking} + helpers"), helpers_py=HELPERS)
    for arch, offset in {"sm80": b"6666", "sm90": b"15554"}.items():  # in bytes
        manifest = project.built(arch)
        assert offset in manifest.read(manifest.variants()[0].ptx, manifest.variants()[0].ptx_sha256)


def test_a_global_that_cannot_be_exported_is_named(project):
    asking = "import os\n@triton.constexpr_function\ndef log(n):\n    return n * int(os.environ.get('N', 1))\n"
    project.write(
        COPY_TOML,
        kernels_py=KERNEL.replace("@triton.jit\ndef copy", asking + "@triton.jit\ndef copy"),
        helpers_py=HELPERS,
    )
    assert "os is a module, which cannot be exported" in project.refused("sm80", 1)


def test_the_precision_of_products_that_a_library_sets_is_kept(project):
    toml = product_toml("{ M = 32, K = 32 }", "fp32")
    assert variant(project.write(toml, kernels_py=PRODUCT)).tensor_cores
    exact = "import os\nos.environ['TRITON_F32_DEFAULT'] = 'ieee'\n"
    assert not variant(project.write(toml, kernels_py=exact + PRODUCT)).tensor_cores
