"""Runs the tutorials' own commands, as a newcomer with no C compiler would."""

import itertools
import os
import re
import shutil
import subprocess
import tomllib
import venv
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tutorial.workflows import WorkflowRun

ROOT = Path(__file__).parents[2]
COMPILER = re.compile(r"(.*-)?(cc|gcc|g\+\+|c\+\+|c89|c99|cpp|clang(\+\+)?|as|ld(\.\w+)?|nvcc|ptxas)(-[\d.]+)?")


def commands_before_the_gpu_step(page):
    tokens = MarkdownIt().parse((ROOT / "docs" / page).read_text(encoding="utf-8"))
    for token, following in itertools.pairwise(tokens):
        if token.type == "heading_open" and "GPU" in following.content:
            return
        if token.type == "fence" and token.info == "sh":
            yield token.content
    raise AssertionError("the tutorial has no GPU step")


def programs_without_compilers(folder):
    folder.mkdir()
    for program in Path("/usr/bin").iterdir():
        if not COMPILER.fullmatch(program.name) and not program.name.startswith(("python", "pip")):
            (folder / program.name).symlink_to(program)
    return folder


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    """That of a shell with a new virtual environment. The tutorials share it, since both start alike."""
    tmp_path = tmp_path_factory.mktemp("newcomer")
    clone, environment = tmp_path / "clone", tmp_path / "venv"
    ignored = shutil.ignore_patterns(".[!g]*", ".git", "*.so", "*.egg-info", "build", "dist", "site")
    shutil.copytree(ROOT, clone, ignore=ignored)
    venv.create(environment, with_pip=True)
    # The newest torch would make this test change by itself.
    group = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["dependency-groups"]["tests"]
    (tmp_path / "pins.txt").write_text("\n".join(pin for pin in group if "==" in pin))
    env = {name: value for name, value in os.environ.items() if name not in ("CC", "PYTHONPATH", "VIRTUAL_ENV")}
    env |= {
        "PATH": f"{environment}/bin:{programs_without_compilers(tmp_path / 'bin')}",
        "STRATA": str(clone),
        "PIP_CONSTRAINT": str(tmp_path / "pins.txt"),
        # Compiling only the modules of torch that get imported is much quicker.
        "PIP_COMPILE": "0",
        "PYTHONDONTWRITEBYTECODE": "",
    }
    return env | {"VIRTUAL_ENV": str(environment)}


def follow(page, folder, env):
    subprocess.run(["bash", "-euxc", "".join(commands_before_the_gpu_step(page))], cwd=folder, env=env, check=True)


def test_the_tutorial_ends_with_installed_wheels_and_a_working_launcher(tmp_path, env):
    follow("tutorial.md", tmp_path, env)

    program = "import strata_kernels as s; print(*(m.cell for m in s.load('softener-kernels').installed.manifests))"
    cells = subprocess.check_output(["python", "-c", program], cwd=tmp_path, env=env, text=True)
    assert cells.split() == ["sm75-cu12", "sm75-cu13", "sm90-cu12", "sm90-cu13"]
    (record,) = Path(env["VIRTUAL_ENV"]).glob("lib/*/site-packages/strata_kernels-*.dist-info/toolchain.json")
    assert "(host-" in record.read_text(), "the launcher was not built by the locked compiler"


@pytest.fixture(scope="module")
def library(tmp_path_factory, env):
    folder = tmp_path_factory.mktemp("library")
    follow("library.md", folder, env)
    return folder / "mylib"


def served_launches(library, env):
    """The workload's, in the tutorial's new environment, on the stand-in driver and with no compiler of any kind."""
    make = "import strata_matrix, support.kits; print(support.kits.compile_standin(strata_matrix.BUILD_PLATFORM, '..'))"
    with_tests = env | {"PYTHONPATH": str(ROOT / "tests")}
    driver = subprocess.check_output(["python", "-c", make], cwd=library, env=with_tests, text=True).strip()
    log = library.with_name("driver.log")
    log.unlink(missing_ok=True)
    command = [library.with_name("fresh") / "bin/python", "-m", "support.served", driver, log, "75", "", "workload.py"]
    # The stand-in's helper imports pytest, which this environment lacks.
    borrowed = f"{ROOT / 'tests'}:{Path(pytest.__file__).parents[1]}"
    own = {"PYTHONPATH": borrowed, "PATH": "", "STRATA_KERNELS_LIVE": "0", "HOME": str(library.parent)}
    subprocess.run(command, cwd=library, env=own, check=True)
    return re.findall(r'"call": "launch", "name": "(\w+)"', log.read_text())


def test_a_librarys_extra_ends_in_a_served_launch(library, env):
    shown = re.search(r"```toml\n(.*?)```", (ROOT / "docs/library.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    assert (
        library / "pyproject.toml"
    ).read_text() == f"{(ROOT / 'examples/mylib/pyproject.toml').read_text()}\n{shown}"
    installed = library.with_name("fresh").glob("lib/*/site-packages/mylib*.dist-info")
    names = "mylib", "mylib_kernels", "mylib_kernels_sm75_cu12", "mylib_kernels_sm75_cu13"
    assert sorted(path.stem for path in installed) == [f"{name}-2.3.1" for name in names]
    assert served_launches(library, env) == ["rms_norm_kernel"]


def test_the_installed_pytest_option_records_the_same_launches(library, env, tmp_path):
    (tmp_path / "test_workload.py").write_text("import runpy\ndef test_it(): runpy.run_path('workload.py')")
    subprocess.run(["pip", "install", "pytest"], env=env, check=True)
    options = "--strata-record", f"--strata-out={tmp_path}/again.jsonl", "-W", "error::pytest.PytestWarning"
    subprocess.run(["pytest", *options, tmp_path / "test_workload.py"], cwd=library, env=env, check=True)
    assert (tmp_path / "again.jsonl").read_text() == (library / "launches.jsonl").read_text()


@pytest.fixture
def workflow(library, env, tmp_path):
    (runtime,) = library.glob("dist/strata_kernels-*.whl")
    return WorkflowRun(library, tmp_path, env, {"STRATA_KERNELS_URL": runtime.as_uri()})


def test_the_workflow_publishes_an_index_that_installs(workflow, library, env, capfd):
    assert workflow.run("v2.3.1") == ["plan", "build", "build", "simulate", "check", "publish-index"]
    assert "sm75-cu13, simulated as the Tesla T4: passed" in capfd.readouterr().out
    pip = [library.with_name("fresh") / "bin/python", "-m", "pip"]
    names = (
        "mylib",
        "mylib-kernels",
        "mylib-kernels-sm75-cu12",
        "mylib-kernels-sm75-cu13",
        "strata-kernels",
        "pyelftools",
    )
    subprocess.run([*pip, "uninstall", "--yes", *names], env=env, check=True)
    subprocess.run([*pip, "install", "--index-url", workflow.published().as_uri(), "mylib[sm75]"], env=env, check=True)
    assert served_launches(library, env) == ["rms_norm_kernel"]


def test_the_workflow_stops_at_a_recording_that_is_out_of_date(workflow, capfd):
    workflow.commit("workload.py", "import torch, mylib; mylib.rms_norm(torch.ones(8, 3000, device='cuda'))")
    with pytest.raises(subprocess.CalledProcessError):
        workflow.run()
    assert "launches.jsonl is out of date" in capfd.readouterr().err


def test_the_workflow_refuses_pypi_before_it_publishes_anything(workflow, capfd):
    workflow.inputs |= {"pypi": True, "simulate": False}
    with pytest.raises(subprocess.CalledProcessError):
        workflow.run("v2.3.1")
    assert "has not registered that name" in capfd.readouterr().err
    assert not workflow.published().exists()
