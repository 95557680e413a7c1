"""Every include folder of a call takes effect, in any spelling, and nothing of the recorder's machine is kept."""

import inspect
import sysconfig
from dataclasses import replace

import pytest
import tvm_ffi.cpp
from torch.utils import cpp_extension

from strata_build.toolchains import cuda_toolchain
from strata_kernels.format.signature import NotAValueError
from strata_kernels.interop.extensions.calls import LoadCall
from strata_kernels.interop.extensions.describing import describe_call
from strata_kernels.interop.extensions.old_lines import cleaned_line
from strata_kernels.interop.extensions.requests import LoadRequest
from strata_kernels.interop.toolchain_folders import is_toolchains
from strata_matrix import find_cell

SPELLINGS = [
    "-I{}",
    "-I {}",
    "-I=/absent,{}",
    "-isystem {}",
    "--include-path={}",
    "--include-directory={}",
    "-Xcompiler=-I{}",
    "-Xcompiler -I{}",
    "-Xcompiler=-fPIC,-I{},-O2",
    "-Xcompiler=-isystem,{}",
    "-Xcompiler -isystem -Xcompiler {}",
    "--compiler-options '-Wall -I{}'",
    "--compiler-options=-iquote{}",
    "-Xpreprocessor -I -Xpreprocessor {}",
    "-Wp,-I{}",
]


@pytest.fixture
def root(tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/more.h").write_text("#define MORE 9")
    (tmp_path / "main.cu").write_text("#include <more.h>\nint width = WIDTH;")
    return tmp_path


def call_of(function, loader, *args, **kwargs):
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return LoadCall(LoadRequest(loader, function, dict(bound.arguments)))


@pytest.fixture
def record(root):
    def record(*flags, **options):
        sources = [root / "main.cu"]
        call = call_of(cpp_extension.load, "torch", "demo", sources, extra_cuda_cflags=list(flags), **options)
        return describe_call(call, root)

    return record


@pytest.fixture
def record_inline(root):
    return lambda text: describe_call(call_of(cpp_extension.load_inline, "torch", "demo", text), root)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_of_an_include_folder_becomes_a_link(record, root, spelling):
    row = record(spelling.format(root / "own"))
    assert row.folders == [".", "own"]
    assert row.include == ["folder1"]
    assert "folder1" in " ".join(row.flags)
    assert str(root) not in row.line()
    assert cleaned_line(row, root) == row


@pytest.mark.parametrize("spelling", ["-include {}", "-imacros{}", "--pre-include={}", "-Xcompiler=-include,{}"])
def test_each_spelling_of_a_forced_header_becomes_a_link(record, root, spelling):
    row = record(spelling.format(root / "own/more.h"))
    assert row.forced == ["folder1/more.h"]
    assert str(root) not in row.line()
    assert cleaned_line(row, root) == row


@pytest.mark.parametrize("spelling", ["-L{}", "-L {}", "-Wl,-rpath,{}", "-Xlinker -rpath={}", "-Xcompiler=-L{}"])
def test_a_path_for_the_linker_is_left_out(record, root, spelling):
    assert record("-O3", spelling.format(root)).flags == ["-O3"]


@pytest.mark.parametrize(
    "spelling",
    ["-DX={}", "-DX=a:{}", "-DX=file://{}", "-DX=prefix{}", "-B{}", "@{}", "-Xcompiler=-DA=1/2,-B{}", "-I$HOME/x"],
)
def test_any_other_path_is_refused(record, root, spelling):
    with pytest.raises(NotAValueError):
        record(spelling.format(root))


def test_a_slash_that_is_no_path_is_kept(record):
    flags = ["-DHALF=(N)/2", "-DHEADER=sub/x.h", "-Xcompiler=-DTHIRD=9/3,-O2", "-include", "sys/types.h"]
    assert record(*(f"'{flag}'" for flag in flags)).flags == flags


@pytest.mark.parametrize("header", ["stdio.h", "Python.h", "cuda_runtime_api.h", "torch/extension.h", "torch/all.h"])
def test_a_folder_is_not_the_toolchains_for_holding_one_of_its_names(root, header):
    (root / "include/torch").mkdir(parents=True)
    (root / "include/beside").mkdir()
    (root / "include" / header).touch()
    assert not is_toolchains(str(root / "include"))
    assert not is_toolchains(str(root / "include/beside"))


def test_the_toolchains_own_folders_are_left_out(record):
    cuda = cuda_toolchain(find_cell("sm75-cu12")).target_folder() / "include"
    folders = [*cpp_extension.include_paths(), sysconfig.get_path("include"), "/usr/include", cuda]
    assert record(*(f"-I{folder}" for folder in folders)).call == record().call


def test_a_toolchains_folder_that_hides_a_later_one_is_refused(record, root):
    (root / "own/Python.h").touch()
    (root / "main.cu").write_text("#include <Python.h>")
    folders = [root / "own", sysconfig.get_path("include")]
    assert record(extra_include_paths=folders).include == ["folder1"]
    with pytest.raises(NotAValueError, match=r"Python\.h"):
        record(extra_include_paths=folders[::-1])


def test_a_folder_that_only_the_environment_puts_forward_is_refused(record, root, monkeypatch):
    monkeypatch.setenv("CPATH", str(root / "own"))
    assert record(f"-I{root}/own").include == ["folder1"]
    for flags in ([], [f"-idirafter {root}/own"]):
        with pytest.raises(NotAValueError, match=r"more\.h"):
            record(*flags)


def test_folders_are_searched_in_each_loaders_order(root):
    def searched(function, loader, **sources):
        options = {"extra_include_paths": [root], "extra_cuda_cflags": [f"-I{root}/own"]}
        call = call_of(function, loader, "demo", **sources, **options)
        return [flag for flag in call.flags if flag != "-I"]

    assert searched(cpp_extension.load, "torch", sources=[root / "main.cu"]) == ["folder0", "folder1"]
    assert searched(tvm_ffi.cpp.load, "tvm-ffi", cuda_files=[root / "main.cu"]) == ["folder1", "-Itvm_ffi", "folder0"]


def test_a_relative_folder_starts_at_the_build_folder(record, root):
    assert record("-Iown", build_directory=root).folders == [".", "own"]
    assert record("-Iown").folders == ["."]


@pytest.mark.parametrize("flags", ["-DTOKEN=hunter2", "-Dhunter2", "-DWIDTH=12345678", "-Xcompiler=-DA=hunter2"])
def test_free_text_from_the_environment_is_not_recorded(record, monkeypatch, flags):
    monkeypatch.setenv("NVCC_APPEND_FLAGS", flags)
    with pytest.raises(NotAValueError, match="NVCC_APPEND_FLAGS"):
        record()


def test_switches_and_folders_from_the_environment_take_effect(record, root, monkeypatch):
    monkeypatch.setenv("NVCC_PREPEND_FLAGS", f"-ccbin /opt/g++ --use_fast_math -DWIDTH=4 -Xcompiler=-I{root}/own")
    assert record().flags == ["--use_fast_math", "-DWIDTH=4", "-Xcompiler=-I,folder1"]


def test_an_inline_source_loses_the_paths_that_are_not_code(record_inline, root):
    row = record_inline(f'// from {root}/main.cu\n#line 7 "{root}/main.cu"\nint one;')
    assert '// from main.cu\n#line 7 "main.cu"' in row.texts["inline/main.cpp"]
    with pytest.raises(NotAValueError, match="holds a path"):
        record_inline(f'const char* data = "{root}/own"; // "')


def test_an_old_line_is_cleaned_or_dropped(record, root, tmp_path_factory, monkeypatch):
    def old(*flags):
        return replace(record(), flags=list(flags))

    cleaned = cleaned_line(old(f"-Xcompiler=-I{root}/own", f"-L{root}"), root)
    assert cleaned.flags == ["-Xcompiler=-I,folder1"]
    assert cleaned.folders == [".", "own"]
    for flag in (f"-Xcompiler=-I{tmp_path_factory.mktemp('outside')}", "-Xcompiler=-I/gone/away", "-DX=a:/gone/away"):
        with pytest.raises(NotAValueError):
            cleaned_line(old(flag), root)
    row = old("-DTOKEN=hunter2")
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-DTOKEN=hunter2")
    with pytest.raises(NotAValueError, match="NVCC_APPEND_FLAGS"):
        cleaned_line(row, root)
