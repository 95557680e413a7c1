"""A program that runs nvcc itself, from its recording to each way that it can miss."""

import os
import subprocess
import sys
import zipfile

import pytest

from strata_build.project.recordings import read_recording
from strata_kernels.audit.inspection import find_problems
from support.projects import strata_build


def served(project, *arguments, **env):
    result = project.run("jit.py", *arguments, POLICY="error", **env)
    assert result.returncode == 0, result.stderr
    return result.stdout


def miss(project, *arguments, **env):
    result = project.run("jit.py", *arguments, POLICY="error", **env)
    assert result.returncode == 1
    return result.stderr


def test_each_command_is_one_line_and_a_link_holds_its_compiles(built):
    shapes = sorted(([each["product"] for each in row["compiles"]], "link" in row) for row in built.rows())
    assert shapes == [(["cubin"], False), (["library"] * 2, True), (["object"] * 2, True), (["ptx"], False)]
    assert "compiler runs: 4" in built.recorded.out
    assert find_problems(built.manifest.folder) == []


def test_neither_the_recording_nor_the_wheels_hold_a_path(built):
    held = [(built.folder / "launches.jsonl").read_bytes()]
    for wheel in map(zipfile.ZipFile, built.dist.glob("*.whl")):
        held += map(wheel.read, wheel.namelist())
    private = [built.folder.parent.name, "/tmp/", os.path.expanduser("~/"), sys.prefix]
    assert [text for text in private if any(text.encode() in data for data in held)] == []


@pytest.mark.parametrize("idiom", ["library", "at_once"])
def test_a_library_gives_what_the_plain_compiler_does(moved, own_toolkit, idiom):
    plain = moved.run("jit.py", idiom, compilers=True, **own_toolkit)
    assert "answer 110" in plain.stdout, plain.stderr
    assert served(moved, idiom) == plain.stdout


def test_a_cubins_questions_get_the_compilers_own_answers(moved, own_toolkit):
    def lines(text):
        return [line for line in text.splitlines() if "Compile time" not in line and "nvcc warning" not in line]

    plain = moved.run("jit.py", "cubin", compilers=True, **own_toolkit).stdout
    assert all(text in plain for text in ("release 12.9", "Used ", "STO_ENTRY"))
    assert lines(served(moved, "cubin")) == lines(plain)


def test_ptx_is_served_with_its_line_table(moved):
    ptx = served(moved, "ptx")
    assert "0f40E00000" in ptx  # 7.0
    assert "kernel.cuh" in ptx


def test_the_variable_activates_a_program_that_imports_no_compiler(moved):
    start = (
        f"import site; site.addsitedir({str(moved.site)!r}); import strata_kernels.activation.start_up, runpy, sys; "
    )
    start += "sys.argv[:] = 'jit.py', 'library'; runpy.run_path('jit.py')"
    env = os.environ | {"PATH": "", "CUDA_HOME": os.devnull, "STRATA_KERNELS_ACTIVATE": "*"}
    output = subprocess.check_output([sys.executable, "-c", start], cwd=moved.folder, env=env, text=True)
    assert "answer 110" in output


def test_deactivating_restores_the_environment(moved):
    (moved.folder / "check.py").write_text(
        "import os, strata_kernels\nbefore = dict(os.environ)\nstrata_kernels.activate('demo')\n"
        "strata_kernels.activate('demo', 'error')\nassert os.environ['CUDA_HOME'] != before['CUDA_HOME']\n"
        "strata_kernels.deactivate()\nassert os.environ == before"
    )
    result = moved.run("check.py")
    assert result.returncode == 0, result.stderr


def test_it_is_served_where_no_cache_can_be_written(moved):
    assert "answer 110" in served(moved, "library", STRATA_KERNELS_CACHE=f"{os.devnull}/cache")


@pytest.mark.parametrize(
    ("file", "text", "difference"),
    [
        ("include/second/more.h", "#define MORE 3", "more.h differs"),
        ("kernel.cuh", "#define MORE 2", "kernel.cuh differs"),
        ("include/first/more.h", "#define MORE 3", "first/more.h is new"),
        ("more.h", "#define MORE 3", "more.h is new"),
        ("include/first/stdlib.h", "#include_next <stdlib.h>", "stdlib.h is new"),
        ("hundred.h", "", "hundred.h differs"),
        ("host.cpp", "int other;", "host.cpp is not in the sm75-cu12 wheel of demo 1.0: its source differs"),
    ],
)
def test_an_edited_or_new_file_is_a_miss(moved, file, text, difference):
    (moved.folder / file).write_text(text)
    assert difference in miss(moved, "library")


@pytest.mark.parametrize(
    ("flags", "env", "difference"),
    [
        (["-DFAST=1"], {}, "it has -DFAST=1"),
        ([], {"ARCH": "sm_80"}, "it has -arch=sm_80 and it lacks -arch=sm_75"),
        ([], {"GAIN": "7"}, "config.inc differs"),
        ([], {"NVCC_APPEND_FLAGS": "--use_fast_math"}, "it has -use_fast_math"),
        ([], {"PTXAS_FLAGS": "-O0"}, "the variable PTXAS_FLAGS"),
        (["--keep"], {}, "the flag --keep"),
        (["-Xcompiler", "-march=native"], {}, "the flag -march=native"),
    ],
)
def test_another_command_is_a_miss(moved, flags, env, difference):
    assert difference in miss(moved, "ptx", *flags, **env)


def test_a_header_on_the_environments_path_is_a_miss(moved, tmp_path):
    (tmp_path / "stdlib.h").touch()
    assert "CPATH" in miss(moved, "ptx", CPATH=str(tmp_path))


def test_a_damaged_output_is_never_served(moved):
    (ptx,) = moved.site.rglob("*.ptx")
    ptx.write_text(ptx.read_text().replace("0f40E00000", "0f41000000"))
    assert "is damaged" in miss(moved, "ptx")


def test_a_miss_goes_to_the_real_compiler_and_warns(moved, own_toolkit):
    """The host's object is still served, and is compiled again for this machine's linker."""
    result = moved.run("jit.py", "library", compilers=True, POLICY="warn", GAIN="7", **own_toolkit)
    assert "answer 114" in result.stdout, result.stderr
    assert "MissWarning" in result.stderr
    assert "config.inc differs" in result.stderr


def test_a_miss_is_an_error_on_request_though_there_is_a_compiler(moved, own_toolkit):
    assert "config.inc differs" in miss(moved, "library", compilers=True, GAIN="7", **own_toolkit)


def test_the_host_compilers_other_users_are_left_alone(moved, own_toolkit):
    (moved.folder / "other.py").write_text(
        "import subprocess\nopen('main.cpp', 'w').write('int main() { return 3; }')\n"
        "subprocess.run(['c++', 'main.cpp', '-o', 'main'], check=True)\nprint(subprocess.call('./main'))"
    )
    result = moved.run("other.py", compilers=True, POLICY="error", **own_toolkit)
    assert (result.stdout, result.stderr) == ("3\n", "")


def test_recorded_misses_are_built_and_served(moved, own_toolkit):
    env = {"POLICY": "compile", "GAIN": "7", "MISSES": "launches.jsonl", "STRATA_KERNELS_AS": "sm75"}
    assert moved.run("jit.py", "library", compilers=True, **env, **own_toolkit).returncode == 0
    assert len(read_recording([moved.folder / "launches.jsonl"]).lines) == 5
    cudart = moved.site / "nvidia"
    moved.built("sm75")
    (moved.site / "nvidia").symlink_to(cudart)
    assert "answer 114" in served(moved, "library", GAIN="7")
    assert "answer 110" in served(moved, "library")


def test_an_edited_header_needs_only_another_build(moved):
    moved.edit("include/second/more.h", "2", "4")
    moved.built("sm75")
    assert "0f41100000" in served(moved, "ptx")  # 9.0


def test_relocatable_code_a_host_source_and_a_fatbin(moved, own_toolkit, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", own_toolkit["LD_LIBRARY_PATH"])
    assert moved.record("--arch", "sm75", "--replace", run=["jit.py", "separately"]).status == 0
    moved.built("sm75")
    plain = moved.run("jit.py", "separately", compilers=True, **own_toolkit).stdout
    assert "answer 110" in plain
    assert served(moved, "separately") == plain
    moved.edit("hundred.h", "100", "200")
    assert "hundred.h differs" in miss(moved, "separately")


def test_recording_again_finds_nothing_new(moved):
    result = moved.record("--arch", "sm75", "--check", run=["jit.py", "cubin"])
    assert result.status == 0, result.err


def test_a_source_that_is_generated_inside_the_project_is_kept(moved, monkeypatch):
    monkeypatch.setenv("JIT_FOLDER", str(moved.folder))
    assert moved.record("--arch", "sm75", "--replace", run=["jit.py", "ptx"]).status == 0
    moved.built("sm75")
    assert "0f40E00000" in served(moved, "ptx")


def test_code_for_another_arch_fails_the_build(moved, monkeypatch):
    monkeypatch.setenv("ARCH", "sm_80")
    assert moved.record("--arch", "sm75", "--replace", run=["jit.py", "ptx"]).status == 0
    assert "cannot run on sm75" in moved.refused("sm75", 1)


@pytest.mark.parametrize(
    ("flag", "env", "reason"),
    [
        ("-DTOKEN=hf_0123456789abcdefgh", {"MY_TOKEN": "hf_0123456789abcdefgh"}, "the variable MY_TOKEN"),
        ("-DWHO=alice", {"MY_FLAGS": "-O3 -DWHO=alice"}, "the variable MY_FLAGS"),
        ("-DCARD=4111111111111111", {"MY_FLAGS": "-DCARD=4111111111111111"}, "the variable MY_FLAGS"),
        ("-DBUILT_FOR_ACME_CORP", {"MY_FLAGS": "-DBUILT_FOR_ACME_CORP"}, "the variable MY_FLAGS"),
        ("-O3", {"NVCC_APPEND_FLAGS": "-DWHO=alice"}, "the variable NVCC_APPEND_FLAGS"),
        ("-DDATA=/home/alice/data", {}, "names a path"),
    ],
)
def test_what_is_private_is_not_recorded(moved, monkeypatch, own_toolkit, flag, env, reason):
    for name, value in (env | own_toolkit).items():
        monkeypatch.setenv(name, value)
    before = moved.rows()
    result = moved.record("--arch", "sm75", run=["jit.py", "ptx", flag])
    assert reason in result.err
    assert "ended with status" not in result.err
    assert moved.rows() == before


def test_a_folder_within_another_keeps_its_name_to_itself(project, tmp_path):
    (tmp_path / "alice").mkdir()
    (tmp_path / "alice/gain.h").write_text("#define GAIN 2")
    (tmp_path / "k.cu").write_text("#include <gain.h>\n__global__ void k(int* x) { *x = GAIN; }")
    command = ["nvcc", "-ptx", "-arch=sm_60", f"-I{tmp_path}/alice", f"{tmp_path}/k.cu"]
    assert (
        project.write().record("--arch", "sm60", run=["-c", f"import subprocess; subprocess.run({command})"]).status
        == 0
    )
    assert sorted(project.rows()[0]["compiles"][0]["embedded"]) == ["outside0/k.cu", "outside1/gain.h"]
    assert "alice" not in str(project.rows())


def test_asking_for_nvccs_version_installs_nothing(project, monkeypatch, tmp_path, capfd):
    monkeypatch.setenv("STRATA_BUILD_TOOLCHAINS", str(tmp_path / "toolchains"))
    project.write().record("--arch", "sm60", run=["-c", "import os; os.system('nvcc --version >&2')"])
    assert "release 12.9, V12.9." in capfd.readouterr().err
    assert not list(tmp_path.glob("toolchains/*"))


def test_a_line_that_was_edited_wrongly_is_refused(moved):
    moved.edit("launches.jsonl", '"outside0/config.inc"', '"outside0/../../config.inc"')
    assert "launches.jsonl:1" in strata_build("wheel", moved.folder, "--arch", "sm75").err
