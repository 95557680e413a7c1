"""What public reports trip on compiles for every arch. tests/gpu/test_live_on_gpu.py checks the numbers."""

import importlib

import pytest
import triton
from triton.compiler import ASTSource

import strata_kernels
from strata_kernels import UnsupportedError
from strata_kernels.interop.triton.plain_kernel import compiles_in_a_child
from support.projects import LIVE
from support.standin import Tensor

pytestmark = pytest.mark.isolated
HALF = Tensor("float16")
INTEGERS = Tensor("int32")
BYTES = Tensor("uint8")


@pytest.fixture
def features(start):
    def features(gpu):
        start(gpu)
        triton.set_allocator(lambda *_: BYTES)
        return importlib.import_module("feature_kernels")

    return features


def lowerings(handle):
    return [each.name for each in handle._built[2].lowerings]


@pytest.mark.parametrize("gpu", [60, 75, 86, 89, 90, 120])
def test_every_narrow_conversion(features, gpu):
    kernels = features(gpu)
    opcodes = *kernels.FP8, *kernels.HALVES, *kernels.BLACKWELLS
    ptx = kernels.convert[(1,)](INTEGERS, INTEGERS, INTEGERS, 128, tuple(map(kernels.assembly_for, opcodes))).asm["ptx"]
    assert [opcode in ptx for opcode in kernels.FP8] == [gpu >= 89] * len(kernels.FP8)
    assert [opcode in ptx for opcode in kernels.BLACKWELLS] == [gpu >= 100] * len(kernels.BLACKWELLS)


@pytest.mark.parametrize("gpu", [61, 80, 86])
def test_fp16_by_fp4(features, gpu):
    assert "microscaled-products" in lowerings(features(gpu).half_by_fp4[(1,)](HALF, BYTES, BYTES, Tensor()))


@pytest.mark.parametrize(("gpu", "uses_tma"), [(75, []), (90, []), (120, [False]), (100, [False, True])])
def test_descriptors_gather_and_scatter_through_tma_where_it_can(features, gpu, uses_tma):
    kernels = features(gpu)
    codes = {each: kernels.move_rows[(1,)](HALF, INTEGERS, HALF, 99, each).asm["ptx"] for each in (False, True)}
    assert [scatters for scatters, code in codes.items() if "cp.async.bulk" in code] == uses_tma


@pytest.mark.parametrize(("gpu", "has_them"), [(61, False), (89, False), (90, True)])
def test_dependent_launch_and_clusters_are_used_only_where_the_card_has_them(features, machine, gpu, has_them):
    kernels = features(gpu)
    handle = kernels.double_after_waiting[(3,)](Tensor(), launch_pdl=True)
    assert ("griddepcontrol" in handle.asm["ptx"]) == has_them
    assert bool(machine.last.attributes) == has_them
    kernels.double_after_waiting[(3,)](Tensor(), num_ctas=2)
    assert machine.last.grid == [6 if has_them else 3, 1, 1]


@pytest.mark.parametrize(("gpu", "is_fitted"), [(61, True), (70, False)])
def test_a_tile_that_is_too_large_to_be_transposed_in_shared_memory_is_stored_as_it_is(features, gpu, is_fitted):
    handle = features(gpu).stored_transposed[(1,)](Tensor(), Tensor(), Tensor())
    assert ("uncoalesced" in lowerings(handle)) == is_fitted


def test_a_kernel_that_looks_at_its_cluster_is_refused(start):
    with pytest.raises(UnsupportedError, match=r"(?s)and reads ctaid.x.*result = tl.inline_asm.*compiles for is sm90"):
        start(86).by_assembly[(1,)](INTEGERS, "add.u32 $0, $1, 0; mov.u32 $0, %ctaid.x;", num_ctas=2)


def test_assembly_that_needs_a_later_ptx_gets_it(start):
    handle = start(80).by_assembly[(1,)](INTEGERS, "cvt.rna.satfinite.tf32.f32 $0, $1;")
    assert "cvt.rna.satfinite" in handle.asm["ptx"]
    assert ".version 8.0" not in handle.asm["ptx"]


def test_a_failure_of_the_pipeliner_is_cured_by_fewer_stages(features):
    handle = features(86).product_at_claimed_places[(1,)](HALF, HALF, Tensor(), INTEGERS, 7)
    strata_kernels.deactivate()
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(4)}
    source = ASTSource(handle.src.fn, handle.src.signature, attrs=aligned)
    plain_compiles = compiles_in_a_child(lambda: triton.compile(source, handle.metadata.target))
    assert lowerings(handle) == ([] if plain_compiles else ["fewer-stages"])
    assert not plain_compiles or not triton.__version__.startswith(("3.6", "3.7"))


def test_a_build_names_the_line_and_the_oldest_arch_too(project):
    source = (LIVE / "live_kernels.py").read_text()
    toml = """
    [triton.summed]
    function = "kernels:by_assembly"
    signature = { x = "*i32:16" }
    constants = { CODE = ["redux.sync.add.s32 $0, $1, 0xffffffff;"] }
    """
    message = project.write(toml, kernels_py=source).refused("sm75", 1)
    (line,) = (at for at, text in enumerate((project.folder / "kernels.py").open(), 1) if "inline_asm" in text)
    assert f"which this arch lacks. See kernels.py:{line}. The oldest arch that it builds for is sm80." in message
