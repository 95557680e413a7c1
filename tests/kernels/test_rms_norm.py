import pytest
import torch
from comparing import Fenced, assert_matches, misaligned, padded, strided, transposed

from strata_kernels import ops
from strata_kernels.ops._rms_norm import reference

pytestmark = pytest.mark.op("rms_norm")


@pytest.mark.parametrize("columns", [1, 128, 250, 512, 1024, 2047, 4096, 4099, 14336])
def test_matches_the_reference(randn, columns):
    x, weight = randn(11, columns, scale=3), randn(columns)
    assert_matches(ops.rms_norm(x, (columns,), weight, 1e-5), reference.rms_norm(x, (columns,), weight, 1e-5))


@pytest.mark.parametrize(("shape", "normalized"), [((48,), (48,)), ((2, 3, 5, 16), (5, 16))])
def test_defaults_are_those_of_torch(randn, shape, normalized):
    x = randn(*shape, scale=1e-3)  # small enough for eps to matter
    got = ops.rms_norm(x, normalized)
    assert_matches(got, reference.rms_norm(x, normalized))
    torch.testing.assert_close(got.cpu(), torch.nn.functional.rms_norm(x.cpu().float(), normalized).to(x.dtype))


def test_squares_beyond_fp16_stay_finite(randn):
    x = randn(3, 256, scale=1e4)
    assert_matches(ops.rms_norm(x, 256), reference.rms_norm(x, (256,)))


@pytest.mark.parametrize("view", [misaligned, padded, strided, transposed])
def test_views(randn, view):
    x, weight = randn(2, 5, 160), randn(1, 160)
    fenced = Fenced(x, *x.shape)
    assert ops.rms_norm(view(x), [160], view(weight)[0], out=fenced.out) is fenced.out
    assert_matches(fenced.out, reference.rms_norm(x, [160], weight))
    fenced.assert_intact()


@pytest.mark.parametrize("columns", [96, 9001])
def test_in_place(randn, columns):
    x = randn(5, columns)
    want = reference.rms_norm(x, [columns])
    ops.rms_norm(x, [columns], out=x)
    assert_matches(x, want)


@pytest.mark.parametrize("shape", [(0, 64), (2, 0, 64), (3, 0)])
def test_empty(randn, shape):
    assert ops.rms_norm(randn(*shape), shape[-1:], randn(shape[-1])).shape == shape
