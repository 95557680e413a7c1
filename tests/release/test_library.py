"""`pip install "mylib[sm75]"`, and the wheels' activation as the library is imported."""

import contextlib
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from support.libraries import BACKENDS, write_library
from support.projects import strata_build

TESTS = Path(__file__).parents[1]
POLICY = "from strata_kernels.activation import server; print(server._server and server._server._active.on_miss)"


def succeeds(*arguments):
    result = strata_build(*arguments)
    assert result.status == 0, result.err
    return result


def release(project, *options):
    with contextlib.chdir(project.folder):
        succeeds("record", "--no-gpu")
        succeeds("wheel", ".", "--arch", "sm75", *options)
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", project.dist, project.folder]
    subprocess.run(command, check=True, capture_output=True)


class Environment:
    """A new one, which borrows torch and Triton from that of the tests."""

    def __init__(self, folder, standin_library):
        venv.create(folder, symlinks=True)
        self.folder = folder
        self.site = next(folder.glob("lib/*/site-packages"))
        (self.site / "borrowed.pth").write_text("\n".join([*site.getsitepackages(), str(TESTS)]))
        self._library = standin_library

    def install(self, *arguments):
        return self.python("-m", "pip", "install", "--isolated", "--no-index", "--no-compile", *arguments)

    def python(self, *arguments, **env):
        command = [self.folder / "bin/python", *arguments]
        return subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True)

    def on_a_gpu(self, program, **env):
        """The program's output, with the stand-in driver loaded."""
        start = f"import ctypes; ctypes.CDLL({str(self._library)!r}).standin_start(b'/dev/null', 13000); "
        done = self.python("-c", start + program, **env)
        assert done.returncode == 0, done.stderr
        return (done.stdout + done.stderr).strip()


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runtime")
    succeeds("runtime", "--out", folder)
    return folder


@pytest.fixture(scope="module")
def installed(tmp_path_factory, runtime, standin_library):
    """Gives a backend's library, released for one CUDA alone, and an environment that has installed it."""
    known = {}

    def install(backend):
        if backend not in known:
            project = write_library(tmp_path_factory.mktemp(backend), backend)
            succeeds("init", project.folder, "--arch", "sm75,sm90")
            release(project, "--cuda", "12")
            environment = Environment(tmp_path_factory.mktemp("environment"), standin_library)
            done = environment.install("--find-links", project.dist, "--find-links", runtime, "my-lib[sm75]")
            assert done.returncode == 0, done.stderr
            known[backend] = project, environment
        return known[backend]

    return install


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_extra_brings_wheels_that_serve_the_library_with_no_line_in_it(installed, machine, backend):
    project, environment = installed(backend)
    assert [path.name for path in environment.site.glob("strata_caches/*/sm*")] == ["sm75-cu12"]
    served = "-m", "support.served", machine.library, machine.log, "75", "", project.folder / "workload.py"
    done = environment.python(*served, STRATA_KERNELS_LIVE="0", HOME=str(environment.folder))
    assert done.returncode == 0, done.stderr  # with no compiler on its PATH, a miss would fail
    assert machine.last.name == "copy"
    assert environment.python(*served, STRATA_KERNELS_ON_IMPORT="0", HOME=str(environment.folder)).returncode


@pytest.mark.parametrize(
    ("program", "policy"),
    [
        ("import my_lib.kernels", "compile"),
        ("import triton, my_lib", "compile"),
        ("import triton, importlib.util; importlib.util.find_spec('my_lib')", "None"),
        ("import strata_kernels as s; s.activate(on_miss='error'); import my_lib.kernels", "error"),
        ("import my_lib, strata_kernels as s; s.activate(on_miss='warn'); import triton", "warn"),
        ("import my_lib.kernels, strata_kernels as s; s.activate(on_miss='warn')", "warn"),
        ("import strata_kernels as s; s.deactivate(); import my_lib.kernels", "None"),
    ],
)
def test_the_programs_own_word_stands(installed, program, policy):
    assert installed("setuptools")[1].on_a_gpu(f"{program}; {POLICY}") == policy


def test_a_namespace_package_activates_too(installed):
    environment = installed("cibuildwheel")[1]
    (environment.site / "my_lib/__init__.py").unlink()
    assert environment.on_a_gpu(f"import my_lib.kernels; {POLICY}") == "compile"


def test_it_joins_a_project_that_the_program_activated(installed):
    program = "import strata_kernels as s; s.activate('other', 'warn'); import my_lib.kernels; " + POLICY
    program += "; print(*(each.installed.project for each in server._server._active.caches))"
    assert installed("setuptools")[1].on_a_gpu(program).split() == ["warn", "other", "my-lib-kernels"]


def test_other_programs_import_nothing_of_ours(installed):
    program = "import sys, json, triton; print([name for name in sys.modules if 'strata' in name])"
    assert installed("setuptools")[1].on_a_gpu(program) == "[]"


def test_the_library_still_imports_with_an_unknown_triton(installed):
    output = installed("setuptools")[1].on_a_gpu(f"import triton; triton.__version__ = '9.0'; import my_lib; {POLICY}")
    assert output.startswith("None")
    assert "The wheels of my-lib-kernels are not used" in output


def test_a_recording_beside_the_installed_wheels_is_the_same(installed):
    project, environment = installed("hatchling")
    before = (project.folder / "launches.jsonl").read_text()
    out = environment.folder / "again.jsonl"
    command = environment.folder / "bin/python", project.folder / "workload.py"
    succeeds("record", "--no-gpu", "--arch", "sm75,sm90", "--out", out, "--", *command)
    assert out.read_text() == before


def test_each_release_of_the_library_gets_its_own_kernels(tmp_path, installed, runtime, standin_library):
    earlier = installed("hatchling")[0]
    project = write_library(tmp_path / "later", "hatchling")
    project.edit("lib/my_lib/about.py", "2.3.1", "2.4.0")
    succeeds("init", project.folder, "--arch", "sm75")
    release(project, "--cuda", "12")
    environment = Environment(tmp_path / "environment", standin_library)
    places = [each for folder in (earlier.dist, project.dist, runtime) for each in ("--find-links", folder)]
    for arguments, version in [(["my-lib[sm75]==2.3.1"], "2.3.1"), (["--upgrade", "my-lib[sm75]"], "2.4.0")]:
        assert environment.install(*places, *arguments).returncode == 0
        assert {path.stem.partition("-")[2] for path in environment.site.glob("my_lib*.dist-info")} == {version}


def test_gather_wants_every_cell_and_then_names_them_all(tmp_path, installed):
    folder = shutil.copytree(installed("hatchling")[0].folder, tmp_path / "library")
    with contextlib.chdir(folder):
        succeeds("check-set", "dist")
        assert "no wheel of my-lib-kernels 2.3.1 for sm75-cu13" in strata_build("gather").err
        succeeds("wheel", ".", "--arch", "all", "--out", "apart")
        for wheel in Path("apart").glob("*_sm*"):
            shutil.copy(wheel, "dist")
        assert "run `strata-build gather`" in strata_build("check-set", "dist").out
        main = Path(succeeds("gather").out.strip())
        assert main.read_bytes() == Path("apart", main.name).read_bytes()
        succeeds("check-set", "dist")
        file = Path("pyproject.toml")
        file.write_text(file.read_text().replace('archs = "sm75 sm90"', 'archs = "sm75"'))
        assert "the extra sm90 asks for my-lib-kernels[sm90]" in strata_build("gather").err


def test_pypi_is_refused_while_the_runtimes_name_could_be_a_strangers(installed):
    dist = installed("hatchling")[0].dist
    result = strata_build("check-set", dist, "--for-pypi")
    assert result.status == 1
    assert "has not registered that name" in result.err
    for wheel in dist.glob("my_lib_kernels*"):
        with zipfile.ZipFile(wheel) as archive:
            (metadata,) = (name for name in archive.namelist() if name.endswith("/METADATA"))
            assert b"Classifier: Private :: Do Not Upload" in archive.read(metadata)
