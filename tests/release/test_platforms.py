"""One build for three platforms, as installers and the release tools see it."""

import os
import subprocess
import sys
import zipfile

import pytest

from strata_matrix import PLATFORMS
from support.projects import Project, strata_build

TOML = """platforms = "all"
archs = "sm75"
cuda = 12
[kernel.add]
source = "add.cu"
signature = { x = "*fp32" }
block = 32
"""
UV_NAMES = {
    "linux-x86_64": "x86_64-manylinux_2_28",
    "linux-aarch64": "aarch64-manylinux_2_28",
    "windows-x86_64": "x86_64-pc-windows-msvc",
}


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("platforms"))
    project.write(TOML, add_cu="__global__ void add(float* x) { x[threadIdx.x] += 1; }").built("sm75")
    assert strata_build("runtime", "--platform", "all", "--out", project.dist).status == 0
    return project.dist


def test_every_platform_has_the_same_cubins(dist):
    cubins = []
    for platform in PLATFORMS.values():
        with zipfile.ZipFile(next(dist.glob(f"demo_sm75*{platform.wheel_tag}.whl"))) as wheel:
            cubins.append({name: wheel.read(name) for name in wheel.namelist() if name.endswith(".cubin")})
    assert cubins[0] and cubins[0] == cubins[1] == cubins[2]


def run(*arguments):
    env = os.environ | {"PIP_CONSTRAINT": os.devnull}
    return subprocess.run([sys.executable, "-m", *map(str, arguments)], env=env, capture_output=True, text=True)


@pytest.mark.parametrize("platform", PLATFORMS.values(), ids=str)
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_installers_pick_a_platforms_wheels_from_one_folder(dist, tmp_path, platform, installer):
    command = {
        "pip": ["pip", "install", "--platform", platform.wheel_tag, "--only-binary=:all:"],
        "uv": ["uv", "pip", "install", "--python", sys.executable, "--python-platform", UV_NAMES[platform.name]],
    }[installer]
    done = run(*command, "--target", tmp_path, "--find-links", dist, "demo[sm75]")
    assert done.returncode == 0, done.stderr
    for name in ("demo_sm75_cu12", "strata_kernels"):
        assert platform.wheel_tag in next(tmp_path.glob(f"{name}-*/WHEEL")).read_text()


def test_the_set_check_misses_a_platforms_wheel(dist):
    wheels = sorted(dist.glob("demo*.whl"))
    assert strata_build("check-set", *wheels).status == 0
    result = strata_build("check-set", *(wheel for wheel in wheels if "win_amd64" not in wheel.name))
    assert result.status == 1 and "windows-x86_64" in result.out + result.err


def test_an_index_can_link_to_wheels_that_are_elsewhere(dist, tmp_path):
    assert strata_build("index", dist, "--out", tmp_path, "--files-at", "https://example.com/v{version}").status == 0
    assert (tmp_path / "demo-sm75-cu12/index.html").read_text().count('href="https://example.com/v1.0/demo_sm75') == 3
    assert not list(tmp_path.rglob("*.whl"))


def test_audit_says_when_a_wheel_is_for_another_host(dist):
    audit = ("strata_kernels.cli", "audit", next(dist.glob("demo_sm75*win_amd64.whl")), "--arch", "sm75", "--platform")
    assert run(*audit, "windows-x86_64").returncode == 0
    refused = run(*audit, "linux-aarch64")
    assert refused.returncode == 1 and "linux-aarch64" in refused.stdout
