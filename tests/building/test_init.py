import json
import subprocess
import sys
from pathlib import Path

from support.projects import strata_build
from support.sources import COPY

ROOT = Path(__file__).parents[2]


def test_an_empty_folder_becomes_a_project_that_builds_and_passes_its_checks(tmp_path):
    folder = tmp_path / "My Engine"
    assert strata_build("init", folder, "--arch", "6.1").status == 0
    subprocess.run([sys.executable, "-m", "nox", "-s", "build-sm61", "check"], cwd=folder, check=True)
    assert sorted(wheel.name.partition("-")[0] for wheel in folder.glob("dist/*")) == [
        "my_engine_kernels",
        "my_engine_kernels_sm61_cu12",
    ]
    subprocess.run(
        [sys.executable, ROOT / "scripts/actionlint.py", folder / ".github/workflows/kernels.yml"], check=True
    )


def test_it_finds_kernels_and_overwrites_nothing(project):
    project.write(src__kernels_py=COPY, csrc__plain_cu="", csrc__bound_cu="#include <torch/extension.h>", noxfile_py="")
    own = (project.folder / "noxfile.py").read_text()
    result = strata_build("init", project.folder, "--name", "Their_Kernels", "--arch", "sm75")
    assert "Kept your own" in result.out
    assert (project.folder / "noxfile.py").read_text() == own
    toml = (project.folder / "strata.toml").read_text()
    assert all(line in toml for line in ('name = "their-kernels"', 'import-paths = ["src"]', '["csrc/plain.cu"]'))
    listed = json.loads(strata_build("matrix", "--project", project.folder, "--json").out)
    assert [cell["cell"] for cell in listed["cells"]] == ["sm75-cu12", "sm75-cu13"]
    assert "Run: strata-build record --arch sm75" in project.refused("sm75", 2)
    assert strata_build("init", project.folder).status == 2
    assert (project.folder / "strata.toml").read_text() == toml
