import json
import os
import subprocess
import sys

import pytest

from audit.caches import write_cell
from strata_kernels import __version__
from strata_kernels.doctor.advice import card_findings, torch_fix
from strata_kernels.runtime.extensions.torch_builds import install_release
from strata_matrix import CUDAS, Version


@pytest.fixture
def doctor(cli):
    def run(*arguments):
        result = cli("doctor", "--json", *arguments)
        report = json.loads(result.out)
        result.found = {finding["topic"]: finding for finding in report["gpus"][0]["findings"]}
        result.commands = [fix["command"] for fix in report["fixes"]]
        return result

    return run


@pytest.fixture
def site(install_torch, samples):
    """A CUDA 12 torch for sm75 and sm80."""
    return install_torch("12.8", samples.library("sm_75 sm_80"))


def test_a_p100_with_no_sm60_in_torch_names_torch_and_the_build_to_install(cli, site, samples):
    write_cell(site, samples, "engine", "sm60-cu12")
    result = cli("doctor", "--arch", "sm60", "--driver", "12.4")
    (problem,) = [line for line in result.out.splitlines() if line.startswith("  problem")]
    assert result.code == 1
    assert "torch/lib/libtorch_cuda.so: machine code for sm_75 never runs on an older GPU" in problem
    assert result.out.endswith('"torch<2.15" --index-url https://download.pytorch.org/whl/cu126\n')


def test_a_healthy_machine_exits_0_with_the_cell_of_torchs_cuda(doctor, site, samples):
    for cell in ("sm75-cu12", "sm75-cu13", "sm80-cu12"):
        write_cell(site, samples, "engine", cell)
    result = doctor("--arch", "sm75", "--driver", "580.65")
    assert result.code == 0
    assert result.commands == []
    assert result.found["engine"]["text"] == "sm75-cu12 1.0 is chosen"
    assert "sm75-cu13: sm75-cu12 suits it better" in result.found["engine"]["details"]


@pytest.mark.parametrize(("triton", "status"), [(None, 1), ("3.7.1", 0)])
def test_a_missing_wheel_ends_in_the_command_that_installs_it(doctor, site, monkeypatch, triton, status):
    """With Triton, live compiles work without it."""
    monkeypatch.setattr("strata_kernels.doctor.checks.installed_triton", lambda: triton)
    result = doctor("--arch", "sm75")
    assert result.code == status
    assert result.commands == [f'strata-kernels install "strata-kernels[sm75]=={__version__}" --from DIR_OR_URL']


def test_a_fallback_is_a_warning_with_what_does_not_fit(doctor, site, samples):
    write_cell(site, samples, "engine", "sm80-cu12", shared=150_000)
    result = doctor("--arch", "sm86")
    assert result.code == 0
    assert result.found["engine"]["level"] == "warning"
    assert "needs 150000 bytes of shared memory" in result.found["engine"]["details"][0]
    assert result.commands == ['strata-kernels install "engine[sm86]" --from DIR_OR_URL']


@pytest.mark.parametrize("file", ["k.cubin", "manifest.json"])
def test_a_damaged_cell_is_a_problem_with_the_command_that_reinstalls_it(doctor, site, samples, file):
    (write_cell(site, samples, "engine", "sm75-cu12") / file).write_bytes(b"junk")
    result = doctor("--arch", "sm75")
    assert result.code == 1
    assert result.commands[0].startswith('strata-kernels install "engine[sm75-cu12]')


def test_a_backend_that_cannot_run_is_a_warning(doctor, site, install, samples):
    write_cell(site, samples, "engine", "sm75-cu12")
    install("sgl_kernel", {"sgl_kernel/sm100/common_ops.so": samples.fatbin("sm_80")}, "sglang_kernel")
    result = doctor("--arch", "sm75")
    assert result.code == 0
    assert result.found["sgl-kernel"]["level"] == "warning"
    assert result.commands == ["pip uninstall sglang-kernel"]


def test_a_backend_for_another_cudart_than_torchs_is_a_warning(doctor, install_torch, install, samples):
    install_torch("13.0", samples.fatbin("sm_75", 13))
    install("xformers", {"xformers/_C.so": samples.library("sm_80 compute_80")})
    assert "links cudart 12 and torch brings 13" in doctor("--arch", "sm80").found["xformers"]["details"][0]


def test_a_torch_without_cuda_is_a_problem(doctor, install_torch):
    install_torch(None)
    assert doctor("--arch", "sm90").found["torch"]["text"] == "no: it was built without CUDA"


@pytest.mark.parametrize(("arch", "driver", "text"), [("sm120", "12.4", "CUDA 12.8"), ("sm61", "590", "branch 580")])
def test_a_driver_that_cannot_drive_the_card_is_a_problem(doctor, site, arch, driver, text):
    finding = doctor("--arch", arch, "--driver", driver).found["driver"]
    assert finding["level"] == "problem"
    assert text in finding["fix"]["purpose"]


def test_it_answers_with_no_torch_and_no_gpu():
    script = "import sys; sys.modules['torch'] = None; from strata_kernels.cli import main; sys.exit(main())"

    def run(*arguments):
        command = [sys.executable, "-c", script, "doctor", *arguments]
        return subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)

    local = run()
    assert local.returncode == 1
    assert local.stderr == ""
    assert "\nNo GPU\n" in local.stdout
    assert "not installed; strata_kernels.ops needs it" in run("--arch", "sm80").stdout


@pytest.mark.parametrize(
    ("gpus", "driver", "build"),
    [([70], "13.0", "cu126"), ([89], "13.0", "cu132"), ([89], "12.4", "cu126"), ([120], "12.8", "cu128")],
)
def test_the_torch_advised_serves_the_card_and_loads_on_the_driver(gpus, driver, build):
    assert torch_fix(gpus, Version.parse(driver)).command.endswith(build)


def test_orin_is_advised_torchs_own_build_once_its_driver_runs_that():
    for driver in (None, Version(13, 2)):
        assert torch_fix([87], driver, "linux-aarch64").command.endswith("cu132")
    older = torch_fix([87], Version(12, 6), "linux-aarch64")
    assert older.command is None
    assert "NVIDIA's build" in older.purpose


@pytest.mark.parametrize(
    ("cuda", "driver", "runs"), [("13.2", "13.2", True), ("13.0", "13.2", False), ("13.2", "13.0", False)]
)
def test_torchs_ampere_code_runs_on_orin_from_cuda_13_2(cli, install_torch, samples, cuda, driver, runs):
    install_torch(cuda, samples.fatbin("sm_80"))
    report = json.loads(cli("doctor", "--arch", "sm87", "--driver", driver, "--json").out)
    (found,) = (each for each in report["gpus"][0]["findings"] if each["topic"] == "torch")
    assert found["level"] == ("ok" if runs else "problem")


@pytest.mark.parametrize(
    ("version", "major", "build"), [("2.11.0", 13, "cu130"), ("2.15.0", 13, "cu132"), ("2.14.1", 12, "cu126")]
)
def test_a_release_of_torch_is_asked_of_an_index_that_holds_it(version, major, build):
    (cuda,) = (each for each in CUDAS if each.major == major)
    assert install_release(version, cuda).endswith(build)


def test_no_torch_is_advised_where_none_serves_every_card():
    assert torch_fix([61, 120], None).command is None


@pytest.mark.parametrize(
    ("name", "warned"),
    [("NVIDIA GeForce GTX 1660 SUPER", True), ("Quadro T1000", True), ("Tesla T4", False), ("Quadro RTX 4000", False)],
)
def test_a_turing_card_without_tensor_cores_is_warned_of(name, warned):
    warnings = [finding.text for finding in card_findings(75, name) if finding.level == "warning"]
    assert any("no tensor cores" in text for text in warnings) == warned


@pytest.mark.parametrize(
    ("triton", "arch", "said", "unsaid"),
    [
        ("3.7.1", "sm75", ["strata-kernels run", "turing-products", "scaled-products"], ["plain-atomics"]),
        ("3.7.1", "sm60", ["plain-atomics"], ["turing-products"]),
        ("3.7.1", "sm70", ["STRATA_KERNELS_VOLTA_TRITON"], []),
        ("3.6.0", "sm90", ["avoids wgmma-inputs-overwritten"], ["fp8:"]),
        ("3.4.0", "sm75", ["need Triton 3.6 or later"], ["turing-products"]),
        ("4.0.0", "sm75", ["activation is refused"], ["turing-products"]),
        (None, "sm75", ["nothing is compiled live"], ["turing-products"]),
    ],
)
def test_it_says_what_activation_would_change(doctor, site, monkeypatch, triton, arch, said, unsaid):
    monkeypatch.setattr("strata_kernels.doctor.checks.installed_triton", lambda: triton)
    report = doctor("--arch", arch).out
    assert [text for text in said if text not in report] == []
    assert [text for text in unsaid if text in report] == []
