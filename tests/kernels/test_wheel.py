"""What the installed files show with no GPU."""

import zlib
from pathlib import Path

import pytest

from strata_kernels.audit.inspection import find_problems
from strata_kernels.ops._quant_matvec.wrapper import window_size


def test_images_pass_the_gates_and_match_their_hashes(manifest):
    assert find_problems(manifest.folder) == []


@pytest.mark.parametrize("kernel", ["attention", "linear", "nvfp4_linear"])
def test_products_use_tensor_cores_where_there_are_any(manifest, kernel):
    tiles = [variant for variant in manifest.variants(kernel) if variant.config["BM"] > 1]
    assert {variant.tensor_cores for variant in tiles} == {"mma" in manifest.cell.arch.features}


def test_only_the_paged_prefill_tiles_are_left_out(manifest):
    left_out = {(row.kernel, row.constants["PAGED"], row.constants["DECODE"]) for row in manifest.left_out()}
    assert left_out == {("attention", True, False)}


@pytest.mark.parametrize("tokens", [1, 2, 4, 8])
def test_quant_matvec_asks_for_no_more_shared_memory_than_the_arch_has(manifest, tokens):
    limit = manifest.cell.arch.shared_limit
    built = {each.shared for each in manifest.variants("quant_matvec") if each.constants["TOKENS"] == tokens}
    assert built and max(built) <= limit
    for shared in built:
        assert shared / 2 < max(window_size(tokens, columns, shared)[1] for columns in range(32, 2**18, 32)) <= shared


def test_the_cache_compresses_to_under_10_mb(manifest):
    files = [path for path in Path(manifest.folder).rglob("*") if path.is_file()]
    assert 0 < sum(len(zlib.compress(path.read_bytes())) for path in files) < 10e6
