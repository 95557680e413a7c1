import json
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import pytest

from strata_build.project import read_project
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
    subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)  # actionlint then checks the call's inputs
    subprocess.run([sys.executable, ROOT / "scripts/actionlint.py"], cwd=folder, check=True)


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


SETUP = """
    import os, subprocess
    import torch
    from setuptools import Extension, find_packages, setup
    from torch.utils.cpp_extension import CUDA_HOME, BuildExtension, CUDAExtension
    from wheel.bdist_wheel import bdist_wheel

    class Command(bdist_wheel):
        pass

    assert "release 1" in subprocess.check_output([CUDA_HOME + "/bin/nvcc", "-V"], text=True)
    assert torch.__version__ >= "2.9" and not torch.version.hip
    major, minor = torch.cuda.get_device_capability()
    if major < 7:
        raise RuntimeError("needs Volta")
    here = os.path.dirname(__file__)
    nvcc = ["-std=c++20", "-I", here + "/more", "-gencode", f"arch=compute_{major}{minor},code=sm_{major}{minor}"]
    modules = [
        Extension("plain", ["plain.c"]),
        CUDAExtension(
            "engine._C",
            [here + "/csrc/a.cu"],
            include_dirs=["csrc", "absent"],
            define_macros=[("ON", None), ("TEXT", '"a, b"')],
            libraries=["cublas", "z"],
            extra_compile_args={"cxx": ["-O2"], "nvcc": nvcc + ["-lineinfo"] + ["-DFAST"] * (major > 7)},
        ),
    ]
    if os.environ["TORCH_CUDA_ARCH_LIST"] == "9.0":
        flags = {"nvcc": ["-gencode=arch=compute_90a,code=sm_90a"]}
        modules.append(CUDAExtension(name="hopper", sources=["csrc/a.cu"], extra_compile_args=flags, dlink=True))
    setup(packages=find_packages(), ext_modules=modules, cmdclass={"build_ext": BuildExtension.with_options()})
"""


def test_a_setup_pys_extensions_become_tables_with_each_archs_own_flags(project):
    project.write(csrc__a_cu="", more__b_h="")
    (project.folder / "setup.py").write_text(textwrap.dedent(SETUP))
    result = strata_build("init", project.folder, "--arch", "sm61,sm75,sm80,sm90")
    assert all(words in result.err for words in ("For sm61", "needs Volta", "also links z.", "-lineinfo is left out"))
    written = tomllib.loads((project.folder / "strata.toml").read_text())
    assert written["extension"] == {
        "engine._C": {
            "sources": ["csrc/a.cu"],
            "include": ["csrc", "more"],
            "defines": {"ON": 1, "TEXT": '"a, b"'},
            "std": "c++20",
            "host-flags": ["-O2"],
            "flags": [{"when": {"arch": "sm80 sm90"}, "flags": ["-DFAST"]}],
            "only-arch": "sm75 sm80 sm90",
        },
        "hopper": {"sources": ["csrc/a.cu"], "flags": ["-rdc=true"], "arch-specific": True, "only-arch": "sm90"},
    }
    assert written.keys() == {"format", "cache", "extension"}
    assert len(read_project(project.folder).extensions) == 2


def test_a_setup_py_that_fails_gives_its_error_and_writes_nothing(project):
    (project.write().folder / "setup.py").write_text("import absent_helper  # makes a CUDAExtension")
    result = strata_build("init", project.folder)
    assert result.status == 2
    assert [path.name for path in project.folder.iterdir()] == ["setup.py"]
    assert all(words in result.err for words in ("No module named 'absent_helper'", "--no-setup"))
    assert strata_build("init", project.folder, "--no-setup").status == 0


def test_a_program_that_loads_an_extension_is_to_be_recorded(project):
    project.write(run_py="from torch.utils.cpp_extension import load\nload('a', ['a.cu'])", a_cu="")
    assert "strata-build record" in strata_build("init", project.folder).out
    written = tomllib.loads((project.folder / "strata.toml").read_text())
    assert written.keys() == {"format", "cache"}
    assert {"launches", "torch", "python"} <= written["cache"].keys()


def init_with_setup(project, setup, *options):
    project.write(fill_cu=MODULE)
    (project.folder / "setup.py").write_text(textwrap.dedent(setup))
    result = strata_build("init", project.folder, "--arch", "sm61,sm75", *options)
    file = project.folder / "strata.toml"
    result.written = tomllib.loads(file.read_text()) if file.exists() else None
    return result


MODULE = """
    #include <Python.h>
    __global__ void fill(float* x) { x[threadIdx.x] = VALUE; }
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "filling"};
    PyMODINIT_FUNC PyInit_filling() { return PyModule_Create(&module); }
"""
ASKING = """
    import torch, setuptools
    from torch.utils.cpp_extension import BuildExtension, CUDAExtension
    {imports}
    class Build(BuildExtension.with_options(use_ninja=False)):
        pass
    macros = [("YES", None)] if {question} else []
    setuptools.setup(ext_modules=[CUDAExtension("filling", ["fill.cu"], define_macros=macros)])
"""


@pytest.mark.parametrize(
    ("imports", "question"),
    [
        ("from pkg_resources import parse_version", "parse_version(torch.__version__) >= parse_version('2.1')"),
        ("from pkg_resources import packaging", "packaging.version.parse(torch.version.cuda).major >= 12"),
        ("from distutils.version import LooseVersion as V", "V(torch.__version__) > V('2.1')"),
        ("from packaging.version import Version", "torch.__version__ > Version('2.1')"),
        ("from torch.torch_version import TorchVersion", "TorchVersion(torch.__version__) >= (2, 1)"),
        ("import pkg_resources", "pkg_resources.get_distribution('torch').version[0] == '2'"),
        ("import torch.backends.mps", "not torch.backends.mps.is_available() and not torch.xpu.is_available()"),
        ("", "getattr(torch.version, 'musa', None) is None"),
        ("", "int(setuptools.__version__.split('.')[0]) > 60 and torch.compiled_with_cxx11_abi()"),
    ],
)
def test_a_sound_setup_py_gets_true_answers(project, imports, question):
    result = init_with_setup(project, ASKING.format(imports=imports, question=question))
    assert result.err == ""
    assert result.written["extension"]["filling"]["defines"] == {"YES": 1}


def test_what_the_stand_in_does_not_know_is_not_blamed_on_the_file(project):
    result = init_with_setup(project, ASKING.format(imports="", question="torch.backends.cudnn.version() > 9000"))
    assert result.status == 2
    assert "may be sound" in result.err
    assert "does not know torch.backends.cudnn.version" in result.err
    assert "Fix that" not in result.err
    result = init_with_setup(project, ASKING.format(imports="", question="torch.backends.mkl.is_available()"))
    assert result.status == 0
    assert "Check the tables against setup.py" in result.err


def test_the_next_step_is_for_an_arch_that_was_not_left_out(project):
    imports = "assert torch.cuda.get_device_capability() >= (7, 0)"
    assert "wheel . --arch sm75" in init_with_setup(project, ASKING.format(imports=imports, question="True")).out


BY_CMAKE = """
    from setuptools import Extension, setup
    setup(ext_modules=[Extension("pkg.filling", sources=[]), Extension("plain", ["plain.c"])])
"""
CMAKE_LISTS = "project(filling CUDA)\nPython_add_library(filling MODULE fill.cu)"


def compile_commands(project, flags, source="fill.cu"):
    """As CMake 3.25 writes them."""
    build = project.folder / "build/temp"
    (build / "CMakeFiles/target.dir").mkdir(parents=True)
    (build / "CMakeFiles/target.dir/includes_CUDA.rsp").write_text(f'-I"{project.folder}/more"')
    command = (
        f"/cuda/bin/nvcc -forward-unknown-to-host-compiler -Dtarget_EXPORTS {flags} --options-file "
        "CMakeFiles/target.dir/includes_CUDA.rsp --generate-code=arch=compute_52,code=[compute_52,sm_52] "
        f"-Xcompiler=-fPIC -std=c++17 -x cu -c {project.folder / source} -o CMakeFiles/target.dir/fill.cu.o"
    )
    entry = {"directory": str(build), "command": command, "file": str(project.folder / source)}
    (build / "compile_commands.json").write_text(json.dumps([entry]))


def test_cmakes_extension_is_carried_over_from_its_compile_commands_and_builds(project):
    project.write(CMakeLists_txt=CMAKE_LISTS, more__a_h="")
    compile_commands(project, "-DVALUE=2 -O3")
    result = init_with_setup(project, BY_CMAKE)
    table = {"sources": ["fill.cu"], "include": ["more"], "std": "c++17", "flags": ["-DVALUE=2", "-O3"]}
    assert result.written["extension"] == {"pkg.filling": table}
    assert "cannot carry over" not in result.err
    assert [each.name for each in project.built("sm75").libraries()] == ["pkg.filling"]


@pytest.mark.parametrize("flags", [None, "-I_deps/fetched"])
def test_otherwise_init_says_so_and_shows_the_table(project, flags):
    project.write(CMakeLists_txt=CMAKE_LISTS)
    if flags:
        compile_commands(project, flags)
    result = init_with_setup(project, BY_CMAKE)
    assert 'cannot carry over the extension "pkg.filling", since CMake compiles it' in result.err
    assert '[extension."pkg.filling"]\nsources = ["fill.cu"]' in result.err
    assert ("which CMake generates or fetches" in result.err) == bool(flags)
    assert "plain" not in result.err
    assert result.written.keys() == {"format", "cache"}


def test_an_extension_of_a_backend_that_runs_cmake_is_not_dropped_in_silence(project):
    project.write(CMakeLists_txt=CMAKE_LISTS, fill_cu=MODULE, pyproject_toml='[project]\nname = "filling"')
    assert "[tool.strata.extension.NAME]" in strata_build("init", project.folder).err
