"""[tool.strata] in a package's own pyproject.toml."""

import contextlib
import os
import subprocess
import sys
import tomllib

import pytest
import yaml

from strata_build.errors import InputError
from strata_build.project import read_project
from support.libraries import BACKENDS, write_library
from support.projects import strata_build

TABLE = '[tool.strata.cache]\nlaunches = ["launches.jsonl"]\n'
NAMED = '[project]\nname = "my-lib"\nversion = "1.0"\n'


def read(folder, text, *files):
    for file in ("launches.jsonl", *files):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).touch()
    (folder / "pyproject.toml").write_text(text)
    return read_project(folder)


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_init_only_adds_lines_and_the_rest_comes_from_the_package(tmp_path, backend, newline):
    file = write_library(tmp_path, backend).folder / "pyproject.toml"
    file.write_bytes(before := file.read_bytes().replace(b"\n", newline))
    assert strata_build("init", tmp_path, "--arch", "sm75,sm90").status == 0
    after = file.read_bytes().splitlines(keepends=True)
    rest = iter(after)
    assert all(line in rest for line in before.splitlines(keepends=True))
    assert all(line.endswith(newline) for line in after)
    assert not (tmp_path / "strata.toml").exists()
    extras = tomllib.loads(file.read_text())["project"]["optional-dependencies"]
    assert extras["sm90"] == ["my-lib-kernels[sm90,same-version]"]

    files = set(tmp_path.rglob("*"))
    project = read_project(tmp_path)
    assert project.name == "my-lib-kernels"
    assert project.version == "2.3.1"
    assert project.license == "Apache-2.0"
    assert [path.name for path in project.import_paths] == ["lib" if backend == "hatchling" else "src"]
    assert project.activate_on == ("my_lib",)
    assert set(tmp_path.rglob("*")) == files
    assert "has a [tool.strata] already" in strata_build("init", tmp_path).err


@pytest.mark.parametrize(
    "extras",
    [
        'optional-dependencies = { sm75 = ["numpy"] }',
        'optional-dependencies.sm75 = ["numpy"]',
        '[project.optional-dependencies]\nsm75 = [\n  "numpy",  # why\n]\n[tool.other]\n[project.urls]',
    ],
)
def test_extras_in_any_form_keep_what_they_have(tmp_path, extras):
    (tmp_path / "pyproject.toml").write_text(NAMED + extras)
    assert strata_build("init", tmp_path, "--arch", "sm75,sm80").status == 0
    assert tomllib.loads((tmp_path / "pyproject.toml").read_text())["project"]["optional-dependencies"] == {
        "sm75": ["numpy", "my-lib-kernels[sm75,same-version]"],
        "sm80": ["my-lib-kernels[sm80,same-version]"],
    }


def test_dynamic_extras_are_left_to_their_owner(tmp_path):
    (tmp_path / "pyproject.toml").write_text(NAMED + 'dynamic = ["optional-dependencies"]')
    assert 'sm75 = ["my-lib-kernels[sm75,same-version]"]' in strata_build("init", tmp_path, "--arch", "sm75").err
    assert "optional-dependencies" not in tomllib.loads((tmp_path / "pyproject.toml").read_text())["project"]


def test_a_file_that_only_configures_tools_is_left_alone(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.ruff]\n")
    assert strata_build("init", tmp_path).status == 0
    assert read_project(tmp_path).file.name == "strata.toml"


@pytest.mark.parametrize(
    ("more", "files", "paths", "modules"),
    [
        ("", ["my_lib/__init__.py", "extra/__init__.py"], [], ["my_lib"]),
        ("", ["fla/__init__.py", "tests/__init__.py", "setup.py"], [], ["fla"]),
        ("", ["src/one.py", "src/two/__init__.py"], ["src"], ["one", "two"]),
        ('[tool.setuptools]\npackage-dir = { "" = "py" }', ["py/a/__init__.py", "src/b.py"], ["py"], ["a"]),
        ('[tool.poetry]\npackages = [{ include = "a", from = "py" }]', ["py/a/__init__.py"], ["py"], ["a"]),
        ('[tool.scikit-build]\nwheel.packages = ["py/a"]', ["py/a/__init__.py"], ["py"], ["a"]),
    ],
)
def test_the_layout_is_the_packages(tmp_path, more, files, paths, modules):
    project = read(tmp_path, f"{NAMED}{TABLE}{more}", *files)
    assert [path.name for path in project.import_paths] == paths
    assert list(project.activate_on) == modules


def test_the_table_overrules_the_package(tmp_path):
    project = read(tmp_path, f'{NAMED}license = "MIT"\n{TABLE}name = "Other"\nversion = "3"\nlicense = "0BSD"')
    assert project.name == "other"
    assert project.version == "3"
    assert project.license == "0BSD"


def test_a_name_and_version_in_setup_py_are_found(tmp_path):
    (tmp_path / "setup.py").write_text("import setuptools; setuptools.setup(name='Old_Lib', version='4.' + '5')")
    project = read(tmp_path, TABLE)
    assert project.name == "old-lib-kernels"
    assert project.version == "4.5"


@pytest.mark.parametrize("file", ["pyproject.toml", "strata.toml"])
def test_init_names_the_kernels_after_a_setup_pys_package(tmp_path, file):
    write_library(tmp_path)
    layout = "package_dir={'': 'src'}, packages=setuptools.find_packages('src')"
    (tmp_path / "setup.py").write_text(f"import setuptools; setuptools.setup(version='2.' + '3.1', {layout})")
    (tmp_path / "setup.cfg").write_text("[metadata]\nname = My_Lib\n")
    (tmp_path / "pyproject.toml").write_text("[tool.ruff]\n")
    if file == "strata.toml":
        (tmp_path / "pyproject.toml").unlink()
    assert "my-lib-kernels[sm75" in strata_build("init", tmp_path, "--arch", "sm75").err
    project = read_project(tmp_path)
    assert project.file.name == file
    assert project.name == "my-lib-kernels"
    assert project.version == "2.3.1"
    assert project.activate_on == ("my_lib",)
    assert project.import_paths == (tmp_path / "src",)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (NAMED + TABLE + "arch = 'sm75'", "tool.strata.cache.arch: unknown key. Did you mean archs?"),
        (NAMED + TABLE + "archs = 'sm7'", "tool.strata.cache.archs: "),
        (NAMED + TABLE + "name = 'my_lib'", "the package's own name"),
        (NAMED + TABLE + "activate-on = ['a b']", "tool.strata.cache.activate-on[0]"),
        (NAMED + "license = 'Mine'\n" + TABLE, "project.license"),
        (NAMED + "[tool]\nstrata = 1", "tool.strata: must be a table"),
        (NAMED.replace('"1.0"', "1.0") + TABLE, "project.version: 1.0 is not a version"),
        (NAMED + TABLE.replace('"', "\u201c"), "is not valid TOML"),
        ('[project]\nname = ""\nversion = "1"\n' + TABLE, "name, '', is not valid"),
        ('[project]\nname = "My Lib"\nversion = "1"\n' + TABLE, "name, 'My Lib', is not valid"),
        (NAMED, "no pyproject.toml there has a [tool.strata]"),
        (TABLE, "describes no package. Set `name`"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_wrong_file_is_refused_with_its_key(tmp_path, text, words):
    with pytest.raises(InputError) as refused:
        _ = read(tmp_path, text).version
    assert words in str(refused.value)


def test_a_backend_that_fails_is_quoted_and_only_when_the_version_is_needed(tmp_path):
    project = write_library(tmp_path)
    strata_build("init", tmp_path, "--arch", "sm75")
    (tmp_path / "src/my_lib/about.py").write_text("import absent_helper")
    assert strata_build("matrix", "--project", tmp_path).status == 0
    message = project.refused("sm75", 2)
    assert "No module named 'absent_helper'" in message
    assert "set `version` under [tool.strata.cache]" in message


@pytest.mark.parametrize(
    "command", ["wheel . --arch all", "record", "matrix --project .", "gather", "init", "verify", "tune"]
)
def test_both_files_are_an_error_for_every_command(tmp_path, command):
    read(tmp_path, NAMED + TABLE)
    (tmp_path / "strata.toml").touch()
    with contextlib.chdir(tmp_path):
        result = strata_build(*command.split())
    assert result.status == 2
    assert "has both a strata.toml and a [tool.strata]" in result.err


def test_the_workflow_is_a_few_lines_that_pin_what_recorded(tmp_path):
    import torch
    import triton

    write_library(tmp_path, "cibuildwheel")
    assert "OWNER/REPO@COMMIT" in strata_build("init", tmp_path, "--workflow-from", "a b").err
    assert strata_build("init", tmp_path, "--workflow-from", "some/fork@abc123").status == 0
    (file,) = tmp_path.glob(".github/workflows/*")
    assert len(file.read_text().splitlines()) < 30
    (job,) = yaml.safe_load(file.read_text())["jobs"].values()
    assert job["uses"] == "some/fork/.github/workflows/kernels.yml@abc123"
    assert job["with"]["strata-kernels"] == "git+https://github.com/some/fork@abc123"
    assert job["with"]["torch"] == torch.__version__.partition("+")[0]
    assert job["with"]["triton"] == triton.__version__
    assert "cibuildwheel" in job["with"]["build-library"]


TESTS = """
import pytest, torch
from my_lib.kernels import copy

def test_copy():
    x, y = torch.rand(2, 64).to("cuda")
    copy[(1,)](x, y, 64, 64)
    torch.testing.assert_close(x, y)
    copy[(1,)](x, y, 32, 32)
    assert (x == y).all()
"""


def test_a_pytest_option_records_a_librarys_own_tests(tmp_path):
    project = write_library(tmp_path)
    (tmp_path / "workload.py").unlink()
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/conftest.py").write_text("import torch\ntorch.zeros(1, device='cuda')")
    (tmp_path / "tests/test_copy.py").write_text(TESTS)
    assert "python -m pytest" in strata_build("init", tmp_path, "--arch", "sm75,sm80").out

    def run_pytest():
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-p",
            "strata_build.commands.pytest_option",
            "--strata-record",
            "tests",
        ]
        env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    done = run_pytest()
    assert done.returncode == 0, done.stderr
    assert "1 stopped at an assertion" in done.stderr
    assert [(row["constants"]["BLOCK"], row["archs"]) for row in project.rows()] == [
        (32, ["sm75", "sm80"]),
        (64, ["sm75", "sm80"]),
    ]
    (tmp_path / "tests/test_broken.py").write_text("def test_broken(): raise OSError")
    assert run_pytest().returncode == 1
