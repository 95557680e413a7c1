"""How two runs of a launch are compared. The runs here are Python functions that write to tensors on the CPU."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from strata_build.workloads.verifying import comparison
from strata_build.workloads.verifying.comparison import compare_runs
from strata_build.workloads.verifying.tolerance import Tolerance

EXACT, CLOSE = Tolerance(), Tolerance(1e-4, rounds=True)
NAN, INF = float("nan"), float("inf")


def problems(values, from_wheel, plain, tolerance=CLOSE):
    return [gap.problem for gap in compare_runs(values, from_wheel, plain, tolerance).gaps if gap.problem]


def writing(ours, theirs, tolerance=CLOSE, dtype=torch.float32):
    ours, theirs = (torch.tensor(each).to(dtype) for each in (ours, theirs))
    out = torch.zeros_like(ours)
    return problems({"out": out}, lambda: out.copy_(ours), lambda: out.copy_(theirs), tolerance)


def test_each_run_starts_from_the_same_memory_and_the_program_gets_plain_tritons_result():
    x = torch.ones(4)
    assert compare_runs({"x": x}, lambda: x.add_(1), lambda: x.add_(1), EXACT) == (True, [], True)
    assert x.tolist() == [2] * 4
    assert problems({"x": x}, lambda: x.add_(5), lambda: x.add_(1))
    assert x.tolist() == [3] * 4


def test_a_launch_that_writes_nothing_shows_nothing_and_disturbs_no_gradient():
    x = torch.ones(4, requires_grad=True)
    loss = (x * x).sum()
    assert not compare_runs({"x": x, "n": 4, "empty": torch.ones(0)}, lambda: None, lambda: None, EXACT).wrote
    loss.backward()


@pytest.mark.parametrize("piece", [5, 1 << 20])
def test_the_first_difference_is_given_by_its_index_in_the_argument(monkeypatch, piece):
    monkeypatch.setattr(comparison, "_PIECE", piece)
    out = torch.zeros(7, 9, dtype=torch.int32).T[2:]

    def wrong():
        out.fill_(3)
        out[4, 5], out[6, 0] = -1, 4

    assert problems({"pair": (1, out)}, wrong, lambda: out.fill_(3)) == [
        "pair[1] differs in 2 of 49 elements. At [4, 5], the wheel wrote -1 and plain Triton 3."
    ]


def test_stray_and_missing_writes_show():
    storage, source = torch.zeros(8), torch.ones(4)
    values = {"source": source.expand(3, 4), "out": storage[2:6]}

    def right():
        storage[2:6] = 1

    (stray,) = problems(values, lambda: storage[2:7].fill_(1), right)
    assert stray.startswith("the storage around out differs in 1 of 8 elements. At [6]")
    storage.zero_()
    assert [each[:19] for each in problems(values, lambda: source.zero_(), right)] == [
        "source differs in 4",
        "out differs in 4 of",
    ]


def test_views_of_one_storage_are_each_compared_as_their_own_type():
    workspace = torch.zeros(35, dtype=torch.uint8)
    sums, counts = workspace[:16].view(torch.float32), workspace[16:32].view(torch.int32)
    values = {"workspace": workspace, "sums": sums, "tiles": SimpleNamespace(base=counts, block_shape=[4])}

    def run(total, count):
        return lambda: (sums.fill_(total), counts.fill_(count))

    assert not problems(values, run(1.00001, 10**9), run(1, 10**9))
    assert [each[:13] for each in problems(values, run(1, 10**9 + 1), run(1, 10**9))] == ["tiles differs"]


def test_a_reinterpreted_tensor_is_compared_as_the_kernel_sees_it():
    import triton

    bits = torch.zeros(2, dtype=torch.int16)
    values = {"out": triton.reinterpret(bits, triton.language.float16)}
    assert not problems(values, lambda: bits.fill_(0x3C01), lambda: bits.fill_(0x3C00))
    assert problems(values, lambda: bits.fill_(0x3C02), lambda: bits.fill_(0x3C00))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float64])
def test_rounding_allows_one_step_of_the_type_and_not_two(dtype):
    step, rounding = torch.finfo(dtype).eps, Tolerance(rounds=True)
    out = torch.zeros(1, dtype=dtype)

    def after(steps, tolerance):
        ours, theirs = (torch.tensor([1 + count * step], dtype=torch.float64).to(dtype) for count in (steps, 0))
        return problems({"out": out.zero_()}, lambda: out.copy_(ours), lambda: out.copy_(theirs), tolerance)

    assert (bool(after(1, rounding)), bool(after(2, rounding)), bool(after(1, EXACT))) == (False, True, True)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.uint32, torch.int64])
def test_integers_get_no_allowance(dtype):
    assert writing([1, 0], [1, 1], Tolerance(10, rounds=True), dtype)


def test_the_allowance_is_a_fraction_of_the_largest_finite_value_that_was_written():
    assert not writing([100, 0.009, INF], [100, 0, INF])
    assert writing([100, 0.011, INF], [100, 0, INF])
    out = torch.full((2,), 1e30)  # what torch.empty may hold
    assert problems({"out": out}, lambda: out[0].fill_(2), lambda: out[0].fill_(1))


@pytest.mark.parametrize(("ours", "theirs"), [*itertools.product([NAN, INF, -INF, 1.0], repeat=2)])
def test_nans_and_infinities_must_be_in_the_same_places(ours, theirs):
    assert bool(writing([ours, 1.00001], [theirs, 1.0])) == (str(ours) != str(theirs))


def test_a_permutation_passes_only_where_atomics_explain_it():
    permutes = CLOSE._replace(unordered=True, permutes=True)
    for dtype in (torch.int32, torch.float32):
        assert not writing([3, -1, 2], [-1, 2, 3], permutes, dtype)
        assert writing([3, 3, 2], [-1, 2, 3], permutes, dtype)
        assert writing([3, -1, 2], [-1, 2, 3], CLOSE._replace(unordered=True), dtype)


@pytest.mark.parametrize(
    ("plain", "ours", "unordered", "passes"),
    [(1.001, 1.003, True, True), (1.001, 1.01, True, False), (1.001, 1.003, False, False), (2, 1.2, True, False)],
)
def test_atomic_sums_may_vary_about_as_much_as_plain_tritons_do(plain, ours, unordered, passes):
    out, results = torch.zeros(1), iter([plain, 1.0, 1.0])
    runs = lambda: out.fill_(ours), lambda: out.fill_(next(results))
    found = compare_runs({"out": out}, *runs, CLOSE._replace(unordered=unordered))
    assert (not found.gaps[0].problem, found.repeats) == (passes, False)
