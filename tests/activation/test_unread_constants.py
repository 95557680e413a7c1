"""A constant that the kernel never reads causes no miss. STRATA_TEST_SEED makes other kernels."""

import importlib
import os
import random
import sys
from pathlib import Path

import pytest
import triton
import triton.language as tl
from triton.backends.nvidia.compiler import CUDABackend

import strata_kernels
from strata_kernels import MissError
from support.projects import Project
from support.standin import Tensor

# Statements that leave the constant {} alone, and statements that reach it in some way.
IGNORING = ["pass", "total += 1", "total += same(2)", "total += OTHER.{0}", "total += named({0}=3)", "'{0}'"]
READING = [
    "total += {0}",
    "total += same({0})",
    "total += named({0}={0})",
    "{0} += 1",
    "total += 1 if {0} > 2 else 0",
    "for _ in tl.static_range({0}): total += 1",
    "total += [{0} for _ in (1,)][0]",
    'tl.device_print(f"{{{0}}}")',
    "total += tl.sum(tl.arange(0, {0}))",
]
NAMES = "A", "B", "C"
OTHER_VALUES = 4, 0, True, None, "text", 1.5, (1, 2), tl.float16, 1 << 40
PRELUDE = """
import other as OTHER

@triton.jit
def same(x):
    return x

@triton.jit
def named(A: tl.constexpr = 0, B: tl.constexpr = 0, C: tl.constexpr = 0):
    return A + B + C
"""
KERNEL = """
@triton.jit{options}
def kernel{number}(x, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr = 2):
    total = tl.load(x)
    {body}
    tl.store(x, total)
"""


def generate():
    """For each kernel, its statement for each constant. Every statement is used."""
    draw = random.Random(int(os.environ.get("STRATA_TEST_SEED", "0")))
    return [
        dict(zip(draw.sample(NAMES, 3), (each, *draw.choices(IGNORING + READING, k=2)), strict=True))
        for each in IGNORING + READING
    ]


KERNELS = generate()
NAMED_AFTER_A = len(KERNELS)
SOURCE = PRELUDE + "".join(
    KERNEL.format(options="", number=number, body="\n    ".join(each.format(name) for name, each in statements.items()))
    for number, statements in enumerate(KERNELS)
)
SOURCE += KERNEL.format(
    options="(repr=lambda given: f\"for_{given.constants['A']}\")", number=NAMED_AFTER_A, body="pass"
)
WORKLOAD = f"""
import types, kernels
x = types.SimpleNamespace(dtype="int32", data_ptr=lambda: 16)
for number in range({NAMED_AFTER_A + 1}):
    getattr(kernels, f"kernel{{number}}")[(1,)](x, 2, 2)
kernels.kernel0[(1,)](x, **{{"A": 2, "B": 2, {next(iter(KERNELS[0]))!r}: 8}})
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("unread"))
    project.write('launches = ["launches.jsonl"]', kernels_py=SOURCE, workload_py=WORKLOAD)
    project.write(other_py="A = B = C = tl.constexpr(5)")
    result = project.record("--arch", "sm80", run=["workload.py"])
    assert result.status == 0, result.err
    project.manifest = project.built("sm80")
    return project


@pytest.fixture
def start(built, machine, tmp_path):
    def start():
        sys.path[:0] = [str(Path(built.manifest.folder).parents[2]), str(built.folder)]
        os.environ["TRITON_CACHE_DIR"] = str(tmp_path / "triton")
        machine.start(80)
        strata_kernels.activate("demo", "error")
        return importlib.import_module("kernels")

    return start


class FrontEndDone(Exception):
    pass


def stop_at_the_back_end(module, *others):
    raise FrontEndDone(module.str_nodebug())


@pytest.mark.isolated
def test_a_launch_that_is_served_with_another_value_has_the_ir_that_triton_gives_it(start):
    plain_run = triton.JITFunction.run
    CUDABackend.make_ttir = staticmethod(stop_at_the_back_end)
    kernels = start()

    def tritons_ir(kernel, values):
        with pytest.raises((FrontEndDone, triton.CompilationError)) as stopped:
            plain_run(kernel, Tensor("int32"), grid=None, warmup=True, **values)
        return stopped.value.args if stopped.type is FrontEndDone else None

    served = set()
    for number in range(NAMED_AFTER_A + 1):
        kernel = getattr(kernels, f"kernel{number}")
        recorded = dict.fromkeys(NAMES, 2)
        expected = tritons_ir(kernel, recorded)
        assert expected
        for name in NAMES:
            for value in OTHER_VALUES:
                try:
                    kernel[(1,)](Tensor("int32"), **recorded | {name: value})
                except MissError:
                    continue
                assert tritons_ir(kernel, recorded | {name: value}) == expected, (kernel.src, name, value)
                served.add((number, name, repr(value)))
    unread = [(number, name) for number, each in enumerate(KERNELS) for name in NAMES if each[name] in IGNORING]
    assert served == {(*each, repr(value)) for each in unread for value in OTHER_VALUES}


def test_launches_that_differ_only_in_such_a_constant_share_their_images(built):
    variants = built.manifest.variants("kernels:kernel0")
    assert len(variants) == 4
    assert len({each.cubin for each in variants if not each.general}) == 1


@pytest.mark.isolated
@pytest.mark.parametrize("is_declared", [True, False])
def test_by_name_such_a_constant_still_gets_the_config_that_it_was_built_with(project, machine, is_declared):
    kernel = "@triton.jit\ndef one(x, SIZE: tl.constexpr): tl.store(x, 1)"
    if is_declared:
        table = """
            [triton.one]
            function = "kernels:one"
            signature = { x = "*i32:16" }
            constants = { SIZE = [1, 8] }
            configs = [{ num_warps = 1, when = { SIZE = 1 } }, { num_warps = 8 }]
        """
        project.write(table, kernels_py=kernel)
    else:
        workload = WORKLOAD.partition("for number")[0] + "for n in (1, 8): kernels.one[(1,)](x, n, num_warps=n)"
        project.write('launches = ["launches.jsonl"]', kernels_py=kernel, workload_py=workload)
        assert project.record("--arch", "sm80", run=["workload.py"]).status == 0
    project.built("sm80")
    sys.path.insert(0, str(project.site))
    machine.start(80)
    one = strata_kernels.load("demo").kernel("one" if is_declared else "kernels:one")
    assert [one.select(Tensor("int32"), size).threads for size in (1, 8)] == [32, 256]
    if is_declared:
        with pytest.raises(MissError):
            one.select(Tensor("int32"), 2)


@pytest.mark.isolated
def test_the_grid_gets_the_callers_value_also_from_an_autotuner_and_by_name(start, machine):
    kernel = start().kernel0
    name = next(iter(KERNELS[0]))
    others = {each: 2 for each in NAMES if each != name}
    tuned = triton.autotune([triton.Config({name: value}) for value in (11, 12)], key=[])(kernel)
    by_name = strata_kernels.load("demo").kernel("kernels:kernel0")
    for launched, given in [(kernel, {name: 7}), (kernel, {name: 9}), (tuned, {}), (tuned, {}), (by_name, {name: 5})]:
        launched[lambda meta: (meta[name],)](Tensor("int32"), **others, **given)
    assert [call.grid[0] for call in machine.calls("launch")] == [7, 9, 11, 11, 5]


def test_an_overridden_constant_still_tells_variants_apart(project):
    kernel = "@triton.jit\ndef each(x, BLOCKS: tl.constexpr): tl.store(x + tl.program_id(0), 1)"
    workload = WORKLOAD.partition("for number")[0] + "kernels.each[lambda meta: (meta['BLOCKS'],)](x, 8)"
    project.write('launches = ["launches.jsonl"]', kernels_py=kernel, workload_py=workload)
    assert project.record("--arch", "sm80", run=["workload.py"]).status == 0
    assert project.built("sm80").kernel("kernels:each").unread == ("BLOCKS",)
    override = '[[override]]\nfunction = "kernels:each"\narch = "sm80"\nconfig = { BLOCKS = 4 }'
    assert project.write(f'launches = ["launches.jsonl"]\n{override}').built("sm80").kernel("kernels:each").unread == ()


@pytest.mark.isolated
def test_a_kernel_that_now_reads_it_is_a_miss(start):
    kernel = start().kernel0
    name = next(iter(KERNELS[0]))
    kernel._unsafe_update_src(kernel.src.replace("tl.store(x, total)", f"tl.store(x, total + {name})"))
    with pytest.raises(MissError, match="source of kernels:kernel0 differs"):
        kernel[(1,)](Tensor("int32"), **dict.fromkeys(NAMES, 2) | {name: 7})
