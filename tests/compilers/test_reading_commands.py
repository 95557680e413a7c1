"""Commands that mean the same get one key, and those that don't get two."""

import pytest

from strata_kernels.format.signature import NotAValueError
from strata_kernels.interop.compilers.commands import read_command
from strata_kernels.interop.compilers.steps import Compile


@pytest.fixture
def key(tmp_path):
    (tmp_path / "a.cu").write_text("int a;")
    (tmp_path / "libx.a").touch()

    def key(text, tool="nvcc"):
        command = read_command(tool, text.replace("HERE", str(tmp_path)).split(), str(tmp_path), {})
        return Compile(command, command.inputs[0]).step.key

    return key


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("-arch=sm_75 -O3 -DA=1", "--gpu-architecture sm_75 --optimize=3 -D A=1"),
        ("-Ione,two", "-I HERE/three --include-path=/nowhere"),
        ("-o x.o -MD -MF x.d", "-o y.o --threads 8 -ccbin /usr/bin/g++-12"),
        ("-Xcompiler -fPIC", "--compiler-options=-fPIC"),
        ("-I/usr/include", ""),
    ],
)
def test_one_key(key, one, other):
    assert key(f"-c a.cu {one}") == key(f"--compile HERE/a.cu {other}")


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("-c -DA -UA", "-c -UA -DA"),
        ("-c -Ione -Itwo -Ione", "-c -Ione -Itwo -Itwo"),
        ("-c -Ione", "-c -isystem one"),
        ("-c", "-dc"),
        ("-c", "-cubin"),
        ("-c -Xptxas -O1", "-c -Xptxas -O2"),
        ("-c -include a.cu", "-c -include b.h"),
    ],
)
def test_two_keys(key, one, other):
    assert key(f"a.cu {one}") != key(f"a.cu {other}")


@pytest.mark.parametrize(
    ("tool", "text"),
    [
        ("nvcc", "a.cu"),
        ("nvcc", "-E a.cu"),
        ("nvcc", "-c a.cu a.cu"),
        ("nvcc", "-c missing.cu"),
        ("nvcc", "-c a.cu -o"),
        ("nvcc", "-ptx a.cu -o -"),
        ("nvcc", "-c a.cu --options-file flags"),
        ("nvcc", "-c a.cu -Xptxas --options-file=flags"),
        ("nvcc", "-c a.cu -Xcompiler @flags"),
        ("nvcc", "-c a.cu -Xcompiler -Iinclude"),
        ("nvcc", "-c a.cu -Xcompiler -fopenmp"),
        ("nvcc", "-shared a.cu libx.a"),
        ("c++", "-c a.cu @flags"),
        ("c++", "-c a.cu -fplugin=mine"),
        ("c++", "-c a.cu -Wp,-Iinclude"),
        ("c++", "-shared a.cu -Wl,HERE/libx.a"),
        ("c++", "-shared a.cu -Wl,--version-script=names"),
    ],
)
def test_what_may_read_or_write_other_files_is_refused(key, tool, text):
    with pytest.raises(NotAValueError):
        key(text, tool)
