"""`verify` with a real GPU: natively on sm90, and replaying sm75."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from support.projects import strata_build
from support.tampering import in_ptx, tampered

pytestmark = pytest.mark.isolated
CHECKED = Path(__file__).parents[1] / "support/checked"
COMPARED = {"shift", "product", "rounded_twice", "column_sums", "enqueue", "by_arch", "warp_count"}
SHIFT = """
import checked_kernels, torch
x, out = torch.zeros(2, 128, device="cuda")
def shift(n=96, block=128): checked_kernels.shift[(1,)]((x, out), n, BLOCK=block)
"""
BY_NAME = """
import strata_kernels, torch
kernel = strata_kernels.load("sample").kernel
x, out = torch.ones(2, 1000, device="cuda")
kernel("scale")[lambda meta: (-(-1000 // meta["BLOCK"]),)](x, out, 2, 1000, NEGATE=False)
"""


@pytest.fixture
def needs_sm90():
    """Called inside the test's own process, since it loads the driver."""

    def check():
        from strata_kernels.runtime.driver import native_archs

        if native_archs()[:1] != [90]:
            pytest.skip("needs an sm90 GPU")

    return check


@pytest.fixture
def checked(needs_sm90, tmp_path, monkeypatch):
    """Gives an arch's wheel in the project's dist, from STRATA_TEST_WHEELS or built here."""
    folder = os.environ.get("STRATA_TEST_WHEELS") and Path(os.environ["STRATA_TEST_WHEELS"]).absolute()
    monkeypatch.chdir(shutil.copytree(CHECKED, tmp_path / "checked"))

    def wheel(arch):
        needs_sm90()
        record = ["--arch", arch, "--no-gpu", "--out", "launches.jsonl", "--", sys.executable, "checked_workload.py"]
        if folder:
            Path("launches.jsonl").touch()
            Path("dist").mkdir(exist_ok=True)
            shutil.copy(next(folder.glob(f"checked_{arch}_*")), "dist")
        else:
            assert strata_build("record", *record).status == strata_build("wheel", ".", "--arch", arch).status == 0
        return next(Path("dist").glob(f"checked_{arch}_*"))

    return wheel


def verify(wheel, program):
    """The exit status, and the findings."""
    result = strata_build("verify", "--wheel", wheel, "--json", "--", sys.executable, "-c", program)
    assert result.out, result.err
    return result.status, json.loads(result.out)["cells"][0]["findings"]


def evidence(folder):
    (cell,) = json.loads(strata_build("report", folder, "--json").out)["cells"]
    return {kernel["name"].rpartition(":")[2]: kernel["evidence"] for kernel in cell["kernels"]}


@pytest.mark.parametrize(("arch", "level"), [("sm90", "native"), ("sm75", "replayed")])
def test_a_right_wheel_passes_and_earns_its_level(checked, arch, level):
    checked(arch)
    result = strata_build("verify", "--arch", arch, "--", sys.executable, "checked_workload.py", "--check")
    print(result.out)
    assert result.status == 0, result.out + result.err
    assert "checked_kernels:shift: 3 identical" in result.out
    assert "through_a_table: it takes addresses as integers" in result.out
    assert "so the reference is" not in result.out
    assert evidence("dist") == dict.fromkeys(COMPARED, level) | {"through_a_table": "inspected"}


def test_a_wrong_constant_is_named_and_fails_the_report(checked):
    wheel = tampered(checked("sm75"), Path("wrong"), in_ptx("shift", "0f3FC00000", "0f3FC01000"))
    status, (finding,) = verify(wheel, SHIFT + "shift(); assert out[0] == 1.5")
    assert status == 1
    assert finding["result"] == "differs"
    assert finding["kernel"] == "checked_kernels:shift"
    assert finding["detail"].startswith(
        "pair[1] differs in 96 of 128 elements. At [0], the wheel wrote 1.50048828125 and plain Triton 1.5."
    )
    assert evidence("wrong")["shift"] == "failed"


def test_a_wrong_atomic_fails(checked):
    wheel = tampered(checked("sm75"), Path("wrong"), in_ptx("enqueue", "%ctaid.x", "%ctaid.y"))
    status, findings = verify(wheel, "import checked_workload")
    (wrong,) = (finding for finding in findings if finding["result"] == "differs")
    assert status == 1
    assert wrong["detail"][:13] == "queue differs"


def test_a_fault_on_the_gpu_names_its_kernel(checked):
    wheel = tampered(checked("sm75"), Path("wrong"), in_ptx("shift", "ret;", "trap;"))
    status, (fault, _) = verify(wheel, SHIFT + "shift()")
    assert status == 1
    assert fault["result"] == "failed"
    assert fault["kernel"] == "checked_kernels:shift"
    assert "the wheel's image did not run" in fault["detail"]


@pytest.mark.parametrize(("first_that_compiles", "reference"), [(80, "sm80"), (90, "sm90")])
def test_a_newer_arch_is_the_reference_where_the_compiler_aborts(checked, first_that_compiles, reference):
    program = f"""
import os
from triton.backends.nvidia.compiler import CUDABackend
lower = CUDABackend.make_llir
CUDABackend.make_llir = lambda self, *a: lower(self, *a) if self.target.arch >= {first_that_compiles} else os.abort()
import checked_workload
"""
    status, findings = verify(checked("sm75"), program)
    print(*findings, sep="\n")
    assert status == 0, findings
    passed = {each["kernel"].partition(":")[2]: each["reference"] for each in findings if each["result"] != "skipped"}
    assert passed == dict.fromkeys(COMPARED, reference)


def test_captured_launches_and_those_past_the_budget_are_counted_and_still_run(checked):
    program = """
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    shift()
graph.replay()
assert out[0] == 1.5
for n in [*range(16, 112, 16)] * 4:
    out.zero_()
    shift(n)
    assert out.count_nonzero() == n
"""
    wheel = checked("sm90")
    for budget, counts in ("inf", "24. Not compared: 1."), ("0", "16. Not compared: 9."):
        result = strata_build(
            "verify", "--wheel", wheel, "--budget", budget, "--", sys.executable, "-c", SHIFT + program
        )
        assert result.status == 0
        assert f"Launches compared: {counts}" in result.out
        assert "CUDA graph" in result.out


def test_a_miss_fails_and_the_workload_goes_on(checked):
    status, findings = verify(checked("sm90"), SHIFT + "shift(3, 64); assert out.count_nonzero() == 3; shift()")
    assert status == 1
    assert [finding["result"] for finding in findings] == ["missed", "identical"]


@pytest.mark.parametrize("cell", ["sm90-cu13", "sm75-cu12"])
def test_launches_by_name_get_their_declared_types(needs_sm90, sample_wheel, tmp_path, monkeypatch, cell):
    needs_sm90()
    program = """
# Triton 3.6 cannot launch with a negative i8.
values = [True, 127, 255, -32768, 65535, -(2**31), 2**32 - 1, -(2**63), 2**63, 0.1, 0.1, 0.1, 0.1]
kernel("scalars")[(1,)](torch.zeros(13, dtype=torch.float64, device="cuda"), *values)
kernel("pair_sum")[(1,)]((x[1:], 7), torch.zeros(1).pin_memory(), x)
source, target = torch.randn(2, 50, 64, device="cuda").half()
kernel("copy_tiles")[(4,)](strata_kernels.Descriptor(source), strata_kernels.Descriptor(target))
"""
    wheel = shutil.copy(sample_wheel(cell), tmp_path)
    status, findings = verify(wheel, BY_NAME)
    assert status == 1
    assert "sample_kernels:scale, cannot be imported" in findings[0]["detail"]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(CHECKED.with_name("sample")), *sys.path]))
    status, findings = verify(wheel, BY_NAME + program)
    assert status == 0, findings
    assert [finding["result"] for finding in findings] == ["identical"] * 4 + ["skipped"], findings
    assert findings[-1]["detail"] == "fill: the sources need --project"


def test_wrong_machine_code_fails_natively(needs_sm90, sample_wheel, tmp_path, monkeypatch):
    def negated(variant, manifest):
        if variant.kernel != "scale" or variant.constants["NEGATE"]:
            return {}
        like = variant.signature, variant.config, {"NEGATE": True}
        (other,) = (
            each for each in manifest.variants("scale") if (each.signature, each.config, each.constants) == like
        )
        return {variant.cubin: manifest.read(other.cubin, other.sha256)}

    needs_sm90()
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(CHECKED.with_name("sample")), *sys.path]))
    status, (finding, _library) = verify(tampered(sample_wheel("sm90-cu13"), tmp_path, negated), BY_NAME)
    assert status == 1
    assert (
        "out differs in 1000 of 1000 elements. At [0], the wheel wrote -2.0 and plain Triton 2.0" in finding["detail"]
    )
