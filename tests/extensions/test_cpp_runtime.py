"""An extension may use today's C++ library, and still load with the C++ runtime of a manylinux_2_28 system."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from strata_build.toolchains import Component, HostCompiler
from strata_kernels.binary import undefined_symbols
from strata_matrix import BUILD_PLATFORM

SOURCE = """
    #include <charconv>
    #include <filesystem>
    #include <future>
    #include <iostream>
    #include <regex>
    #include <sstream>
    #include <vector>
    extern "C" void show() {
      std::ostringstream text;
      char digits[32] = {};
      std::to_chars(digits, digits + 31, 0.25);
      text << std::filesystem::path("a/b.c").extension().string() << ' ' << digits << ' ';
      text << std::regex_replace(std::string("xyz"), std::regex("y+"), "-") << ' ';
      auto later = std::async(std::launch::async, [] { throw std::runtime_error("thrown"); });
      later.wait_for(std::chrono::seconds(30));
      try { later.get(); } catch (const std::exception& error) { text << error.what(); }
      auto token = std::make_shared<int>(7);
      auto first = std::make_exception_ptr(token), second = first;
      first = nullptr;
      text << token.use_count();
      second = nullptr;
      text << token.use_count();
      std::cout << text.str() << *token << std::vector<int>(3).size() << std::endl;
    }
"""


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["-std=c++17 -O0", "-std=c++20 -O2"])
def test_it_runs_with_the_oldest_runtime_and_this_systems(project, flags):
    project.write('launches = ["launches.jsonl"]', show_cpp=SOURCE)
    program = f"import tvm_ffi.cpp\ntvm_ffi.cpp.load('show', cpp_files=['show.cpp'], extra_cflags=[{flags!r}])"
    (project.folder / "program.py").write_text(program)
    project.record("--arch", "sm75", run=["-c", "import os; os.environ['CXX'] = 'none'; import program"])
    manifest = project.built("sm75")
    oldest = Component("oldest-libstdcxx", manifest.cell.platform).install() / "lib/libstdc++.so.6"
    code = "import ctypes, sys; [ctypes.CDLL(path) for path in sys.argv[1:]][-1].show()"
    for runtime in (oldest, "libstdc++.so.6"):
        command = [sys.executable, "-c", code, runtime, os.path.join(manifest.folder, manifest.libraries()[0].file)]
        assert subprocess.check_output(command, text=True) == ".c 0.25 x-z thrown2173\n"


def test_no_part_of_the_runtime_is_borrowed_from_a_library_that_happens_to_export_it(project, tmp_path, monkeypatch):
    """torch's libraries export a few such functions, and their next release may not."""
    exported = "void offered() {}\nvoid _ZNSt6chrono3_V212steady_clock3nowEv() {}"
    (tmp_path / "leaky").mkdir()
    gcc = [HostCompiler(BUILD_PLATFORM).tool("gcc"), "-shared", "-nostdlib", "-fPIC", "-xc", "-"]
    subprocess.run([*gcc, "-o", tmp_path / "leaky/libleaky.so"], input=exported, text=True, check=True)
    monkeypatch.syspath_prepend(tmp_path)
    toml = '[cuda.uses]\nsources = ["uses.cpp"]\nlibraries = [{ package = "leaky", path = "libleaky.so" }]'
    source = """
        #include <chrono>
        extern "C" void offered();
        extern "C" long now() { return offered(), std::chrono::steady_clock::now().time_since_epoch().count(); }
    """
    manifest = project.write(toml, uses_cpp=source).built("sm75")
    needs = undefined_symbols(Path(manifest.folder, manifest.libraries()[0].file))
    assert "offered" in needs
    assert not [symbol for symbol in needs if "steady_clock" in symbol]
