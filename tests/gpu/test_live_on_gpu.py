"""Live compiles on a real GPU, beside plain Triton for that GPU, torch, or the PTX manual."""

import contextlib
import importlib
import os
import re
import subprocess
import sys

import pytest

import strata_kernels
from support.notebook import OLD_CARD, run_notebook
from support.projects import LIVE

pytestmark = pytest.mark.isolated
# Sign, exponent and mantissa bits, as the PTX manual gives them. None has an infinity or a NaN.
SMALL_FLOATS = {"e2m1": (2, 1), "e2m3": (2, 3), "e3m2": (3, 2)}


@pytest.fixture
def start():
    def start():
        import torch
        import triton

        if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("needs an sm90 GPU")
        sys.path.insert(0, str(LIVE))
        torch.manual_seed(0)
        torch.set_default_device("cuda")
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.uint8))
        return torch, importlib.import_module("feature_kernels")

    return start


@contextlib.contextmanager
def live(arch):
    os.environ["STRATA_KERNELS_AS"] = arch
    strata_kernels.activate()
    try:
        yield
    finally:
        strata_kernels.deactivate()


def hard_words(torch):
    """Every fp16 and bf16 value, the fp32 values next to each, every low half, and random bits."""
    codes = torch.arange(2**16)
    exact = torch.cat([codes.short().view(kind).float() for kind in (torch.half, torch.bfloat16)]).view(torch.int32)
    first = torch.cat([exact, exact + 1, exact - 1, codes.int(), torch.randint(-(2**31), 2**31, exact.shape).int()])
    return first, first[torch.randperm(len(first))]


def converted(torch, kernels, opcodes, words):
    out = torch.full((len(opcodes), len(words[0])), -1, dtype=torch.int32)
    kernels.convert[(len(words[0]) // 128,)](*words, out, len(words[0]), tuple(map(kernels.assembly_for, opcodes)))
    return dict(zip(opcodes, out, strict=True))


def with_one_nan(torch, opcode, words):
    """A NaN's payload is not specified."""
    to = opcode.split(".")[-2].removesuffix("x2")
    kind = {"f16": torch.half, "bf16": torch.bfloat16, "f32": torch.float, "tf32": torch.float}.get(to)
    if not kind:
        return words
    values = words.view(kind)
    return torch.where(values.isnan(), torch.nan, values).view(torch.int32)


@pytest.mark.parametrize("arch", ["sm60", "sm75", "sm86"])
def test_narrow_conversions_give_hoppers_bits(start, arch):
    torch, kernels = start()
    words = hard_words(torch)
    opcodes = [*kernels.FP8, *kernels.HALVES]
    expected = converted(torch, kernels, opcodes, words)
    with live(arch):
        found = converted(torch, kernels, opcodes, words)
    wrong = {}
    for opcode in opcodes:
        ours, theirs = (with_one_nan(torch, opcode, each[opcode]) for each in (found, expected))
        if at := (ours != theirs).nonzero().flatten().tolist():
            wrong[opcode] = len(at), [f"{each[at[0]].item() & 0xFFFFFFFF:08x}" for each in (*words, ours, theirs)]
    assert wrong == {}


def by_the_manual(torch, opcode, first, second):
    *_, to, of = opcode.replace("x2", "").split(".")
    name = of if to in ("f16", "bf16") else to
    if name == "ue8m0":
        values = torch.tensor([2.0**power for power in range(-127, 129)], dtype=torch.double)
    else:
        exponents, digits = SMALL_FLOATS[name]
        exponent, fraction = (
            torch.arange(2 ** (exponents + digits)) >> digits,
            torch.arange(2 ** (exponents + digits)) % 2**digits,
        )
        significand = fraction.double() / 2**digits + (exponent > 0)
        values = significand * 2.0 ** (exponent.clamp(min=1) - (2 ** (exponents - 1) - 1))
    lane = 4 if name == "e2m1" else 8
    if name == of:
        table = torch.cat([values[:-1], values[:1] * torch.nan]) if name == "ue8m0" else torch.cat([values, -values])
        halves = torch.stack([table[(first >> shift).long() % len(table)] for shift in (0, lane)], 1)
        return halves.to(torch.bfloat16 if to == "bf16" else torch.half).view(torch.int32).flatten()

    def code_of(word):
        x = word.view(torch.float).double()
        if name == "ue8m0":
            code = (
                torch.searchsorted(values, x.abs())
                if ".rp" in opcode
                else torch.searchsorted(values, x.abs(), right=True) - 1
            )
            return torch.where(x.isnan(), 255, code.clamp(0, 254 if "satfinite" in opcode else 255))
        x = torch.where(x <= 0, 0.0, x) if "relu" in opcode else x
        above = torch.searchsorted(values, x.abs()).clamp(1, len(values) - 1)
        middle = (values[above] + values[above - 1]) / 2
        code = above - ((x.abs() < middle) | ((x.abs() == middle) & (above % 2 == 1))).long()
        return torch.where(x.isnan(), len(values) - 1, code + len(values) * x.signbit())

    return (code_of(first) << lane | code_of(second)).int()


@pytest.mark.parametrize("arch", ["sm61", "sm90"])
def test_blackwells_conversions_follow_the_manual(start, arch):
    torch, kernels = start()
    words = hard_words(torch)
    with live(arch):
        found = converted(torch, kernels, kernels.BLACKWELLS, words)
    expected = {opcode: with_one_nan(torch, opcode, by_the_manual(torch, opcode, *words)) for opcode in found}
    assert [name for name in found if not with_one_nan(torch, name, found[name]).equal(expected[name])] == []


@pytest.mark.parametrize(("arch", "has_tensor_cores"), [("sm75", True), ("sm60", False)])
def test_the_notebook(start, arch, has_tensor_cores):
    start()
    os.environ.update(STRATA_KERNELS_AS=arch, STRATA_KERNELS_TUNE="1")
    output = run_notebook(OLD_CARD)
    assert f"tensor cores: {has_tensor_cores}" in output
    assert float(re.findall(r"relative error: (\S+)", output)[0]) < 1e-5
    assert "histogram is right: True" in output


@pytest.mark.parametrize("arch", ["sm75", "sm90"])
def test_inductors_templates(start, arch, tmp_path, monkeypatch):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path)
    torch, _ = start()
    from torch.nn.attention.flex_attention import flex_attention

    q, k, v = (torch.randn(1, 2, 256, 64).half() for _ in range(3))
    with live(arch):
        found = torch.compile(flex_attention)(q, k, v)
    expected = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float())
    assert (found - expected).norm() < 2e-3 * expected.norm()
    assert not list(tmp_path.rglob("*.cubin"))


TUNED = """
import logging, torch, triton, strata_kernels
from live_kernels import bump, count, product
logging.basicConfig()
logging.getLogger("strata_kernels.live.compiling").setLevel("DEBUG")
strata_kernels.activate()
tuned = triton.autotune([triton.Config({"BLOCK": each}) for each in (4, 1024, 16)], ["n"], restore_value=["x"])(bump)
x = torch.zeros(1 << 22, device="cuda")
tuned[lambda meta: (len(x) // meta["BLOCK"],)](x, len(x))
assert x.unique().tolist() == [1]
values = torch.arange(256, device="cuda") % 4
bins = torch.zeros(4, dtype=torch.int32, device="cuda")
count[(1,)](values, bins, 256)
assert bins.tolist() == [64] * 4
a, b = (torch.randn(4, 32, 32, device="cuda").bfloat16() for _ in range(2))
out = torch.empty(32, 32, device="cuda")
product[(1,)](a, b, out, 4, 32, 32)
torch.testing.assert_close(out, (a.float() @ b.float()).sum(0), rtol=1e-4, atol=1e-4)
print(tuned.best_config.kwargs["BLOCK"], hasattr(tuned, "configs_timings"))
"""


def run_at_once(count, **env):
    env = os.environ | {"PATH": "", "PYTHONPATH": os.pathsep.join([str(LIVE), *sys.path])} | env
    command = [sys.executable, "-c", TUNED]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    results = [each.communicate() for each in [subprocess.Popen(command, env=env, **pipes) for _ in range(count)]]
    assert all(out for out, _ in results), results
    return [out.split() for out, _ in results], sum(err.count("Compiling") for _, err in results)


def test_the_card_chooses_and_a_second_process_uses_its_winner(start):
    start()
    assert run_at_once(1) == ([["1024", "True"]], 5)
    assert run_at_once(1) == ([["1024", "False"]], 0)


def test_eight_processes_on_an_empty_cache_compile_each_kernel_once(start):
    start()
    outputs, compiles = run_at_once(8, STRATA_KERNELS_AS="sm75", STRATA_KERNELS_TUNE="1")
    assert len({output[0] for output in outputs}) == 1
    assert compiles == 5
