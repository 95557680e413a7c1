import base64
import hashlib
import os
import subprocess
import sys

import pytest

from strata_build.errors import BuildError
from strata_build.toolchains import Component, components, cuda_toolchain, tritons
from strata_build.toolchains.tritons import Triton
from strata_matrix import BUILD_PLATFORM, find_cell
from support.projects import strata_build
from support.sources import COPY, COPY_TOML

CELL = find_cell("sm75-cu12")
SMALLEST = Component("driver-12.9", CELL.platform)
STUB = "targets/x86_64-linux/lib/stubs/libcuda.so"


@pytest.fixture
def empty(tmp_path, monkeypatch):
    monkeypatch.setenv("STRATA_BUILD_TOOLCHAINS", str(tmp_path / "tool chains"))
    return tmp_path / "tool chains"


def test_installs_at_once_do_the_work_once_over_an_interrupted_one(empty):
    (empty / SMALLEST.fingerprint).mkdir(parents=True)
    (empty / SMALLEST.fingerprint / "half-written").touch()
    program = (
        "from strata_build.toolchains import Component; from strata_matrix import CELLS\n"
        f"assert (Component({SMALLEST.name!r}, CELLS[0].platform).install() / {STUB!r}).is_file()"
    )
    children = [
        subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        for _ in range(3)
    ]
    output = "".join(child.communicate()[0] for child in children)
    assert [child.returncode for child in children] == [0, 0, 0], output
    assert output.count("Installing") == 1
    assert all(line.startswith(("Installing", "Waiting")) for line in output.splitlines())
    assert not (empty / SMALLEST.fingerprint / "half-written").exists()


def test_a_package_with_another_hash_is_refused(empty, monkeypatch):
    wrong = [package | {"sha256": "0" * 64} for package in SMALLEST.packages]
    monkeypatch.setattr(components, "_locks", lambda platform: {SMALLEST.name: wrong})
    with pytest.raises(BuildError, match="Could not install driver"):
        Component(SMALLEST.name, CELL.platform).install()
    assert not list(empty.glob("*/.complete"))


def test_a_second_build_needs_no_network_and_no_tool_on_the_path(project, tmp_path, monkeypatch):
    project.write(COPY_TOML + '[cuda.lib]\nsources = ["lib.cu"]', kernels_py=COPY, lib_cu="__global__ void f() {}")
    first = project.built("sm75")
    nowhere = tmp_path / "nowhere"
    settings = {
        "STRATA_BUILD_CONDA_CHANNEL": nowhere.as_uri(),
        "PIP_NO_INDEX": "1",
        "STRATA_BUILD_STORE": tmp_path / "store",
    }
    for name, value in (
        settings | {"PATH": nowhere, "NVCC_APPEND_FLAGS": "-bad", "TRITON_OVERRIDE_ARCH": "sm90"}
    ).items():
        monkeypatch.setenv(name, os.fspath(value))
    second = project.built("sm75")
    assert "2 compiled" in project.warnings
    assert second.variants() == first.variants()
    assert second.libraries() == first.libraries()


def test_a_cuda_of_ones_own(project, monkeypatch):
    project.write(COPY_TOML, kernels_py=COPY)
    homes = [cuda_toolchain(find_cell(name)).home for name in ("sm75-cu12", "sm75-cu13")]
    monkeypatch.setenv("STRATA_BUILD_CUDA12_HOME", str(homes[0]))
    assert "own-cuda" in project.built("sm75").toolchain["cuda"]
    monkeypatch.setenv("STRATA_BUILD_CUDA12_HOME", str(homes[1]))
    assert "holds CUDA 13.0, and sm75-cu12 needs" in project.refused("sm75", 2)
    monkeypatch.setenv("STRATA_BUILD_CUDA12_HOME", str(project.folder))
    assert "must name a CUDA folder with bin/nvcc" in project.refused("sm75", 2)


@pytest.mark.slow
def test_a_triton_project_installs_only_a_python_and_the_assemblers(project, tmp_path, monkeypatch):
    monkeypatch.setenv("STRATA_BUILD_TOOLCHAINS", str(tmp_path / "cache/toolchains"))
    monkeypatch.setenv("STRATA_BUILD_STORE", str(tmp_path / "cache/store"))
    project.write(COPY_TOML, kernels_py=COPY)
    assert strata_build("wheel", project.folder, "--arch", "sm75", "--out", tmp_path / "cache/dist").status == 0
    installed = [path.parent.name.rpartition("-")[0] for path in tmp_path.glob("cache/toolchains/*/.complete")]
    assert sorted(installed) == ["ptxas-12.9", "ptxas-13.5", "python"]
    assert int(subprocess.check_output(["du", "-s", "--block-size=1", tmp_path / "cache"]).split()[0]) < 500e6


def test_an_edited_triton_is_not_taken_for_the_locked_one(tmp_path):
    package = tmp_path / "triton"
    package.mkdir()
    version = Triton.locked("3.7", BUILD_PLATFORM).version
    source = f"__version__ = '{version}'  # a".encode()
    digest = base64.urlsafe_b64encode(hashlib.sha256(source).digest()).decode().rstrip("=")
    (tmp_path / f"triton-{version}.dist-info").mkdir()
    (tmp_path / f"triton-{version}.dist-info/RECORD").write_text(f"triton/__init__.py,sha256={digest},{len(source)}")
    for text, is_locked in [(source, True), (source[:-1] + b"b", False)]:
        (package / "__init__.py").write_bytes(text)
        assert tritons._installed.__wrapped__(package, BUILD_PLATFORM).back_end.is_locked == is_locked
