import shutil
import sys

import pytest

from support.projects import ENGINE, Project, strata_build


@pytest.fixture(scope="package")
def recorded(tmp_path_factory):
    """The engine, recorded for two archs with no GPU, and the site folders of its cells."""
    project = Project(shutil.copytree(ENGINE, tmp_path_factory.mktemp("recorded") / "engine"))
    out, workload = project.folder / "launches.jsonl", project.folder / "workload.py"
    project.result = strata_build(
        "record", "--arch", "7.5;9.0", "--no-gpu", "--out", out, "--", sys.executable, workload
    )
    assert project.result.status == 0, project.result.err
    project.manifests = {arch: project.built(arch) for arch in ("sm75", "sm90")}
    return project
