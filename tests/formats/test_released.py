"""What users stored with a release must open whole in every later one. The files in v1/, v2/ and v3/ never change."""

import importlib
import shutil
import sys
from pathlib import Path

import pytest

import strata_kernels
from strata_build.project.recordings import read_recording
from strata_build.project.tuning import read_winners
from strata_kernels.audit.inspection import find_problems
from strata_kernels.format.manifest import Manifest
from strata_kernels.format.tuning import format_winners
from strata_kernels.runtime.driver import Device
from strata_kernels.runtime.selection import Selection
from strata_matrix import Version
from support.projects import Project, unpack
from support.standin import Tensor

V1, V2, V3 = (Path(__file__).with_name(name) for name in ("v1", "v2", "v3"))


@pytest.fixture
def released(tmp_path):
    site = unpack(V1.glob("*.whl"), tmp_path / "site")
    return site, Manifest(site / "strata_caches/released/sm75-cu12")


@pytest.mark.isolated
def test_a_wheel_still_launches_and_its_kernels_still_hash_alike(released, machine):
    site, manifest = released
    assert find_problems(manifest.folder) == []
    sys.path[:0] = [str(site), str(V1)]
    machine.start(75)
    strata_kernels.load("released").kernel("which")[(1,)](Tensor("int32"))
    strata_kernels.activate("released", on_miss="error")
    importlib.import_module("engine").accumulate[lambda meta: (meta["BLOCK"],)](Tensor(), None, Tensor(), 1 << 20)
    assert [(call.name, call.grid[0]) for call in machine.calls("launch")] == [("which_arch", 1), ("accumulate", 1024)]


@pytest.mark.parametrize("folder", [V1, V2], ids=lambda folder: folder.name)
def test_no_image_of_these_wheels_is_recalled(folder, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(folder)
    manifest = Manifest(unpack(folder.glob("*.whl"), tmp_path) / "strata_caches/released/sm75-cu12")
    selection = Selection(manifest, Device.typical(manifest.cell.arch), Version(12, 4), replayed=False)
    assert {selection.why_not(variant) for variant in manifest.variants()} == {None}


@pytest.mark.isolated
def test_a_second_format_wheel_still_serves_under_its_settings(tmp_path, machine, monkeypatch):
    sys.path[:0] = [str(unpack(V2.glob("*.whl"), tmp_path)), str(V2)]
    assert find_problems(tmp_path / "strata_caches/released/sm75-cu12") == []
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    machine.start(75)
    strata_kernels.activate("released", on_miss="error")
    importlib.import_module("second").product[(1,)](Tensor("float16"), Tensor("float16"), Tensor())
    assert machine.last.name == "product"


@pytest.mark.parametrize("folder", [V1, V2], ids=lambda folder: folder.name)
def test_a_project_with_its_recording_and_tuning_still_asks_for_the_same_cache(folder, tmp_path):
    def contents(manifest):
        variants = [(each.kernel, each.signature, each.constants, each.config) for each in manifest.variants()]
        return variants, [each.reason for each in manifest.left_out()], [each.left_out for each in manifest.libraries()]

    released = Manifest(unpack(folder.glob("*.whl"), tmp_path / "site") / "strata_caches/released/sm75-cu12")
    assert contents(Project(shutil.copytree(folder, tmp_path / "project")).built("sm75")) == contents(released)


@pytest.mark.parametrize(
    "file", [V2 / "programs.jsonl", V2 / "extensions.jsonl", V3 / "graphs.jsonl"], ids=lambda file: file.stem
)
def test_a_recording_of_other_kinds_of_kernel_opens_whole(file):
    assert read_recording([file]).text() == file.read_text()


def test_a_tuning_file_that_switches_a_lowering_off_opens_whole():
    (winner,) = read_winners([V3 / "tuning.json"])
    assert winner.without == "prefetch"
    assert format_winners([winner]) == (V3 / "tuning.json").read_bytes()
