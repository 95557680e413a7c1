"""Each lowering, beside the same kernel as plain Triton compiles it for a card that needs none."""

import importlib
import itertools

import pytest

import strata_kernels
from support.projects import LOWERED

pytestmark = [pytest.mark.isolated, pytest.mark.parametrize("arch", ["sm60", "sm61", "sm70", "sm75", "sm86"])]
FORMS = "summed", "stored", "transposed", "batched"


@pytest.fixture
def start(bench, arch):
    """Called in the test's own process. It gives torch, the wheel's kernels by name, and the plain ones."""

    def start(*kernels):
        bench.install(LOWERED, f"{arch}-cu12", kernels)
        return bench.start(arch), strata_kernels.load("lowered").kernel, importlib.import_module("lowered_kernels")

    return start


def same_values(left, right):
    """Zeros of both signs differ, and NaNs do not."""
    left = left.double()
    right = right.double()
    return bool((((left == right) & (left.signbit() == right.signbit())) | (left.isnan() & right.isnan())).all())


def hard_floats(torch):
    """Every fp16 and bf16 value, the fp32 values next to each, and random bits."""
    codes = torch.arange(2**16).short()
    exact = torch.cat([codes.view(torch.half).float(), codes.view(torch.bfloat16).float()]).view(torch.int32)
    return torch.cat([exact, exact + 1, exact - 1, torch.randint(-(2**31), 2**31, exact.shape).int()]).view(torch.float)


@pytest.mark.usual("sm60")
def test_conversions(start):
    torch, kernel, plain = start("widen", "narrow")
    small = (torch.float8_e4m3fn, torch.float8_e5m2)
    wide = (torch.half, torch.bfloat16, torch.float)
    sources = {dtype: torch.arange(256).byte().view(dtype) for dtype in small}
    sources |= {dtype: torch.arange(2**16).short().view(dtype) for dtype in wide[:2]} | {wide[2]: hard_floats(torch)}
    for name, pairs in (("widen", (small, wide)), ("narrow", (wide, (*small, torch.bfloat16)))):
        for source, target in itertools.product(*pairs):
            ours, theirs = (torch.empty_like(sources[source], dtype=target) for _ in range(2))
            kernel(name)[(len(ours) // 256,)](sources[source], ours)
            plain.convert[(len(ours) // 256,)](sources[source], theirs)
            if (source, target) == (torch.float8_e5m2, torch.bfloat16):  # Triton makes numbers of its inf and NaN
                theirs = theirs.where(sources[source].float().isfinite(), sources[source].bfloat16())
            assert same_values(ours, theirs), (source, target)


def hard_operands(torch, dtype, depth):
    """Pairs of 32 rows. Each pair has its own difficulty."""
    left, right = torch.randn(2, 10, 32, depth).double()
    limits = torch.finfo(dtype)
    if dtype in (torch.bfloat16, torch.float):
        left[1] *= torch.logspace(-30, 30, 32)[:, None]
        right[1] *= torch.logspace(-5, 5, 32)[:, None]
        left[2, :, 40:] *= 1e20  # it outgrows the scale of the first tile
        left[3] = left[3] * 1e-39
        right[3] = right[3] * 1e36  # subnormals
        left[4] = left[4].sign() * limits.max
        right[4] = right[4] * 1e-30
    else:
        left[3], left[4] = left[3] * limits.tiny / 4, left[4].sign() * limits.max
    left[5, ::2], right[5, ::3], left[6, :, :32] = 0, 0, 0
    left[7, 1:9, -5:], right[7, 4, :1] = torch.nan, torch.nan
    if dtype != torch.float8_e4m3fn:  # which has no inf
        left[8, 3, :1] = torch.inf
        left[8, 5, -1:] = -torch.inf
        right[9, 7, 33:34] = torch.inf
    return left.to(dtype), right.to(dtype)


@pytest.mark.usual("sm70")
def test_bf16_keeps_its_bits_in_voltas_older_back_end(start, arch):
    if arch != "sm70":
        pytest.skip("only Volta has that back end")
    torch, kernel, plain = start("beside_a_product")
    left, right = (torch.randperm(2**16).short().view(torch.bfloat16) for _ in range(2))
    ties = (2 * torch.randint(128, 256, (2**16,)) + 1 << torch.randint(23, (2**16,))) * torch.tensor([1, -1]).repeat(
        2**15
    )
    whole = (ties + torch.randint(-1, 2, ties.shape)).int()
    ours, theirs = torch.zeros(2, 5, 2**16, dtype=torch.bfloat16)
    kernel("beside_a_product")[(64,)](left, right, whole, ours, torch.zeros(2**16))
    plain.beside_a_product[(64,)](left, right, whole, theirs, torch.zeros(2**16))
    assert [same_values(*pair) for pair in zip(ours, theirs, strict=True)] == [True] * 5


@pytest.mark.usual("sm75")
def test_operands_that_wait_in_registers(start, arch):
    if arch != "sm75":
        pytest.skip("only Turing holds them")
    torch, kernel, _ = start("chained")
    left = torch.randint(-2, 3, (2, 128, 128)).half()
    right = torch.randint(-2, 3, (48, 128)).half()
    kernel("chained")[(1,)](left, right, out := torch.zeros(128, 128), 3)
    assert torch.equal(out, (left[0] - 2 * left[1]).float() @ right.float().T @ right.float())


@pytest.mark.usual("sm70 sm75")
def test_float_products(start, arch):
    torch, kernel, plain = start("float_product")
    dtypes = torch.half, torch.bfloat16, torch.float, torch.float8_e4m3fn, torch.float8_e5m2
    for dtype, form, depth in itertools.product(dtypes, FORMS, (0, 16, 208)):
        left, right = hard_operands(torch, dtype, depth)
        first = torch.randn(10, 32, 32) * (torch.arange(10) == 0)[:, None, None]
        ours = first.clone()
        theirs = first.clone()
        constants = {"FORM": form, "SIDE": 32, "BK": 32}
        kernel("float_product")[(10,)](left, right, ours, depth, **constants)
        plain.product[(10,)](left, right, theirs, depth, **constants | {"FORM": "summed"})
        exact = first + left.double() @ right.double().mT
        size = first.abs() + left.double().abs() @ right.double().abs().mT
        # Ampere's own tf32 products drop the low digits of an operand, which a subnormal may consist of.
        allowed = size * (2e-3 if dtype == torch.float and arch >= "sm70" else 2e-6) + 1e-44
        allowed[3] *= 50 if (dtype, arch) == (torch.float, "sm86") else 1
        finite = theirs.isfinite()
        assert torch.equal(finite, exact.isfinite())
        assert same_values(ours[~finite], theirs[~finite]), (dtype, form, depth)
        wrong = finite & ~((ours - exact).abs() <= allowed)
        assert not wrong.any(), (dtype, form, depth, wrong.nonzero()[:3])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.usual("sm75")
def test_products_of_any_range(start, bench, arch, form):
    if arch == "sm86":
        pytest.skip("it multiplies bf16 and tf32 as they are")
    torch, kernel, _ = start("float_product")
    from support import ranges

    torch.set_default_device("cpu")
    seeds = range((30 if bench.is_thorough else 6) * len(ranges.DIFFICULTIES))
    for dtype, seed in itertools.product((torch.bfloat16, torch.float), seeds):
        depth = (32, 208, 512)[seed // len(ranges.DIFFICULTIES) % 3]
        left, right = ranges.operands(seed, 32, 32, depth, dtype)
        out = torch.zeros(32, 32, device="cuda")
        kernel("float_product")[(1,)](left.cuda(), right.cuda(), out, depth, FORM=form, SIDE=32, BK=32)
        fraction = 2.0**-10 + 2.0**-13 if dtype == torch.float and arch >= "sm70" else 2.0**-17
        ranges.assert_within(out, left, right, fraction, f"{dtype}, seed {seed}")


@pytest.mark.usual("sm75")
def test_products_that_sum_in_fp16(start):
    torch, kernel, plain = start("half_product")
    left, right = hard_operands(torch, torch.half, 208)
    left[4] = 0  # where its sums overflow depends on their order
    ours, theirs = torch.zeros(2, 10, 32, 32).half()
    kernel("half_product")[(10,)](left, right, ours, 208, FORM="summed", SIDE=32, BK=32)
    plain.product[(10,)](left, right, theirs, 208, FORM="summed", SIDE=32, BK=32)
    finite = theirs.isfinite()
    size = left.double().abs() @ right.double().abs().mT
    assert same_values(ours[~finite], theirs[~finite])
    assert ((ours - theirs).abs() <= 1e-3 * size + 2**-21)[finite].all()
    exact = left[0].double() @ right[0].double().T
    assert (ours[0] - exact).norm() <= (theirs[0] - exact).norm(), "it rounds more often than a newer card"


@pytest.mark.usual("sm60 sm61 sm75")
def test_int8_products_are_exact(start):
    torch, kernel, plain = start("int_product")
    for form, depth in itertools.product(FORMS, (0, 16, 4112)):
        left, right = torch.randint(-128, 128, (2, 3, 32, depth)).to(torch.int8)
        left[1] = -128
        right[1] = -127
        left[2, ::2] = 0  # sums far beyond 2**24
        ours = torch.randint(-(2**30), 2**30, (3, 32, 32)).int()
        theirs = ours.clone()
        constants = {"FORM": form, "SIDE": 32, "BK": 32}
        kernel("int_product")[(3,)](left, right, ours, depth, **constants)
        plain.product[(3,)](left, right, theirs, depth, **constants | {"FORM": "summed"})
        assert torch.equal(ours, theirs), (form, depth)


@pytest.mark.usual("sm75")
def test_microscaled_products(start):
    torch, kernel, plain = start("microscaled")
    left = torch.randint(256, (32, 64)).byte()
    scales = torch.randint(100, 150, (2, 32, 2)).byte()
    scales[0, 1, 0] = 255
    scales[1, 2, 1] = 255
    left[3] = 0
    for kind, right in ("e2m1", torch.randint(256, (32, 64)).byte()), ("e5m2", torch.randint(120, (32, 64)).byte()):
        ours, theirs = torch.zeros(2, 32, 32)
        kernel("microscaled")[(1,)](left, right, scales, ours, LEFT="e4m3", RIGHT=kind)
        plain.microscaled[(1,)](left, right, scales, theirs, "e4m3", kind)
        assert torch.equal(ours.isnan(), theirs.isnan()) and 0.3 < ours.isfinite().float().mean() < 1
        assert ((ours - theirs).nan_to_num().abs() <= 1e-5 * theirs.nan_to_num().abs().amax(1, keepdim=True)).all()


def test_fitted_kernels(start):
    torch, kernel, plain = start("deep_product", "crowded")
    left, right = torch.randint(-8, 9, (2, 2, 64, 1296)).half()
    left[0, 1, 700] = torch.inf
    left[0, 2, 5] = torch.nan
    left[0, 3] = 0
    right[1, 4, 1290] = 65504
    ours, theirs = torch.zeros(2, 2, 64, 64)
    kernel("deep_product")[(2,)](left, right, ours, 1296, FORM="summed", SIDE=64, BK=512)
    plain.product[(2,)](left, right, theirs, 1296, FORM="summed", SIDE=64, BK=32)
    assert same_values(ours, theirs)

    source, ours, theirs = torch.randn(3, 32768)
    kernel("crowded")[(1,)](source, ours)
    plain.crowded[(1,)](source, theirs, num_warps=16)
    assert torch.equal(ours, theirs)


def test_atomics_under_contention(start):
    torch, kernel, plain = start("contend", "contend_in_order", "take_turns")
    dtypes = torch.int32, torch.int64, torch.half, torch.bfloat16, torch.float, torch.double
    cases = [("contend", dtype, "acq_rel", "gpu") for dtype in dtypes]
    cases += itertools.product(["contend_in_order"], dtypes[:1], ("relaxed", "acquire", "release"), ("cta", "sys"))
    for name, dtype, order, scope in cases:
        count = 1 if scope == "cta" else 120 if dtype == torch.bfloat16 else 1000  # so that every sum is exact
        values = torch.randint(1, 3, (count, 64)).to(dtype)
        if dtype.is_floating_point:
            values[0, 1:3] = torch.tensor([torch.inf, -torch.inf])
            values[:, 4] = 1 if dtype == torch.float else torch.finfo(dtype).tiny / 64  # fp32's atomics flush these
        (ours, theirs), seen = torch.zeros(2, 7, 64, dtype=dtype), torch.zeros(count, 3, 64, dtype=dtype)
        plain.contend[(count,)](values, theirs, seen.clone(), order, scope, num_warps=1)
        kernel(name)[(count,)](values, ours, seen, SEM=order, SCOPE=scope)
        assert same_values(ours[[0, 1, 4, 5, 6]], theirs[[0, 1, 4, 5, 6]]), (dtype, order, scope)
        assert (seen[:, 0].sort(0).values == torch.arange(count)[:, None]).all(), "two got the same ticket"
        assert ((seen[:, 1] == 0).sum(0) == 1).all(), "a swap had other than one winner"
        if dtype.itemsize > 2:
            handed_on, given = (torch.cat(each) for each in ([seen[:, 2], ours[3:4]], [values, 0 * theirs[1:2]]))
            assert same_values(handed_on.sort(0).values, given.sort(0).values)

    ours, theirs = torch.ones(2, 256, dtype=torch.int32)
    kernel("take_turns")[(100,)](ours, torch.zeros(1, dtype=torch.int32))
    plain.take_turns[(100,)](theirs, torch.zeros(1, dtype=torch.int32))
    assert torch.equal(ours, theirs)


@pytest.mark.usual("sm60")
def test_newer_instructions(start):
    torch, kernel, plain = start("newer_instructions")
    left = hard_floats(torch).view(torch.int32)
    right = left[torch.randperm(len(left))]
    (ours, theirs) = torch.zeros(2, 8, len(left), dtype=torch.int32)
    kernel("newer_instructions")[(len(left) // 256,)](left, right, ours, len(left))
    plain.newer_instructions[(len(left) // 256,)](left, right, theirs, len(left))
    for row, dtype in enumerate((torch.float, torch.half, torch.half)):
        close = {"rtol": 2**-9, "atol": torch.finfo(dtype).tiny / 512, "equal_nan": True}
        torch.testing.assert_close(ours[row].view(dtype), theirs[row].view(dtype), **close)
    for row, dtype in enumerate((torch.float, torch.half, torch.bfloat16, torch.int32, torch.bfloat16), start=3):
        assert same_values(ours[row].view(dtype), theirs[row].view(dtype)), row
