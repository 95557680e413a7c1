"""What each card lacks is rewritten, and nothing else. tests/gpu/test_lowerings_on_gpu.py checks the numbers."""

import functools
import re
import shutil

import pytest

from strata_kernels.lowering.ptx.reading import opcodes
from support.projects import LOWERED, Project, strata_build
from support.sources import PRODUCT, product_toml

TILE = "{ M = 32, K = 32 }"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @functools.cache
    def built(arch):
        project = Project(shutil.copytree(LOWERED, tmp_path_factory.mktemp(arch) / "project"))
        project.manifest = project.built(arch)
        return project

    return built


def names(variant):
    return [lowering.name for lowering in variant.lowerings]


def ptx_of(manifest, variant):
    return manifest.read(variant.ptx, variant.ptx_sha256).decode()


def test_every_product_is_on_turings_tensor_cores(built):
    manifest = built("sm75").manifest
    products = [each for name in ("float_product", "int_product", "microscaled") for each in manifest.variants(name)]
    assert len(products) == 26
    for variant in products:
        (instruction,) = [name for name in opcodes(ptx_of(manifest, variant)) if name.startswith("mma")]
        assert ("m8n8k16" if variant.kernel == "int_product" else "m16n8k8") in instruction
        assert ("scaled-products" in names(variant)) == bool(re.search("bf16|fp32|microscaled", variant.label))
        assert (sum(each.bound for each in variant.lowerings) == 0) == (variant.kernel == "int_product")
        assert ("// slow path" in ptx_of(manifest, variant)) == ("scaled-products" in names(variant))
        assert ("prefetch" in names(variant)) == (variant.constants.get("FORM", "stored") != "stored")
        assert ("packed-tiles" in names(variant)) <= ("prefetch" in names(variant))
    assert {"wide-sums", "packed-tiles"} <= set(names(*manifest.variants("half_product")))
    assert "held-operands" in names(*manifest.variants("chained"))


def test_pascal_gets_dp4a_fences_and_a_warning_about_a_wait(built):
    project = built("sm61")
    manifest = project.manifest
    assert all("dp4a.s32.s32" in ptx_of(manifest, variant) for variant in manifest.variants("int_product"))
    assert "wide-sums" in names(*manifest.variants("half_product"))
    for variant in manifest.variants("contend_in_order"):
        order, scope = variant.constants["SEM"], variant.constants["SCOPE"]
        steps = " ".join(re.findall(r"membar\.\w+|atom(?=\.)", ptx_of(manifest, variant)))
        each = {"relaxed": "atom", "acquire": f"atom membar.{scope}", "release": f"membar.{scope} atom"}[order]
        assert steps.count(each) == steps.count("atom") > 0
        assert ("membar" in steps) == (order != "relaxed")
    assert re.findall(r"(\w+) could hang on sm61", project.warnings) == ["take_turns"]


def test_the_report_names_the_lowerings(built):
    shown = strata_build("report", built("sm61").dist, "--variants").out
    assert re.search(r"take_turns .* plain-atomics\n", shown)
    assert re.search(r"widen\[S=fp8e5, T=fp16\] .* fp8\n", shown)


@pytest.mark.parametrize("element", ["bf16", "fp32", "fp8e4nv", "i8"])
def test_exact_products_stay_off_fp16_tensor_cores(project, element):
    source = PRODUCT.replace("tl.float32", "tl.int32").replace("b, total", "b, total, out_dtype=tl.int32")
    project.write('products = "exact"' + product_toml(TILE, element), kernels_py=source if element == "i8" else PRODUCT)
    (variant,) = project.built("sm75").variants()
    assert variant.tensor_cores == (element == "i8")
    assert "warning" not in project.warnings


@pytest.mark.parametrize(("element", "precision"), [("fp32", "ieee"), ("fp32", "tf32x3"), ("bf16", "ieee")])
def test_a_precision_that_the_kernel_asks_for_is_kept(project, element, precision):
    source = PRODUCT.replace("b, total", f"b, total, input_precision='{precision}'")
    (variant,) = project.write(product_toml(TILE, element), kernels_py=source).built("sm75").variants()
    assert not variant.tensor_cores


@pytest.mark.parametrize(("element", "tensor_cores"), [("fp32", False), ("bf16", True)])
def test_ieee_as_tritons_default_is_about_fp32_alone(project, monkeypatch, element, tensor_cores):
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    (variant,) = project.write(product_toml(TILE, element), kernels_py=PRODUCT).built("sm75").variants()
    assert variant.tensor_cores == tensor_cores


def test_int8_goes_through_fp32_where_there_is_no_dp4a(project):
    source = PRODUCT.replace("tl.float32", "tl.int32").replace("b, total", "b, total, out_dtype=tl.int32")
    (variant,) = project.write(product_toml(TILE, "i8"), kernels_py=source).built("sm60").variants()
    assert names(variant) == ["int8-products"]


@pytest.mark.parametrize(
    "change", [("range(depth)", "tl.range(depth, num_stages=1)"), ("inner[None, :])", "inner[None, :], volatile=True)")]
)
def test_a_loop_that_must_not_load_early_does_not(project, change):
    (variant,) = project.write(product_toml(TILE), kernels_py=PRODUCT.replace(*change)).built("sm75").variants()
    assert names(variant) == ["turing-products"]
