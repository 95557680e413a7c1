"""backend and doctor on a machine with two unlike GPUs."""

import json

import pytest

import strata_kernels
from audit.caches import write_cell
from strata_kernels import _launcher
from strata_kernels.runtime import driver
from strata_matrix import Version

GPUS = (driver.Device(0, "NVIDIA A100", 80, 108, 166912), driver.Device(1, "NVIDIA GeForce GTX 1660", 75, 22, 65536))


@pytest.fixture(autouse=True)
def two_gpus(monkeypatch):
    monkeypatch.setattr(driver, "device", GPUS.__getitem__)
    monkeypatch.setattr(driver, "devices", lambda: GPUS)
    monkeypatch.setattr(driver, "driver_version", lambda: Version(12, 8))
    monkeypatch.setattr(_launcher, "current_device", lambda: 0)
    monkeypatch.delenv("STRATA_KERNELS_AS", raising=False)


def test_backend_answers_for_the_device_named_and_the_real_driver(install, samples):
    install("ampere_only", {"ampere_only/_C.so": samples.fatbin("sm_80")})
    install("cuda_13", {"cuda_13/_C.so": samples.fatbin("sm_75", 13)})
    assert strata_kernels.backend("ampere_only")
    assert not strata_kernels.backend("ampere_only", device="cuda:1")
    assert "the driver is too old" in strata_kernels.backend("cuda_13", device=1).reason
    assert "not a CUDA device" in strata_kernels.backend("ampere_only", device="cpu").reason


def test_doctor_examines_each_gpu_alone(cli, install, install_torch, samples):
    site = install_torch("12.8", samples.library("sm_75 sm_80"))
    install("xformers", {"xformers/_C.so": samples.fatbin("sm_80")})
    for cell in ("sm75-cu12", "sm80-cu12"):
        write_cell(site, samples, "engine", cell)
    result = cli("doctor", "--json")
    report = json.loads(result.out)
    first, second = ([(found["level"], found["text"]) for found in gpu["findings"]] for gpu in report["gpus"])
    assert result.code == 0
    assert {level for level, _ in first} == {"ok"}
    assert ("ok", "sm80-cu12 1.0 is chosen") in first
    assert ("ok", "sm75-cu12 1.0 is chosen") in second
    assert any(level == "warning" and "no tensor cores" in text for level, text in second)
    assert [fix["purpose"].partition(",")[0] for fix in report["fixes"]] == ["Keep xformers off sm75"]
