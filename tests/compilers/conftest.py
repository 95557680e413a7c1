import os
import shlex
import shutil

import pytest

from strata_build.toolchains import cuda_toolchain
from strata_matrix import find_cell
from support.projects import OWN_JIT, Project

IDIOMS = "cubin,ptx,library,at_once"


@pytest.fixture(scope="session")
def toolchain():
    return cuda_toolchain(find_cell("sm75-cu12"))


@pytest.fixture(scope="session")
def built(tmp_path_factory, toolchain):
    project = Project(shutil.copytree(OWN_JIT, tmp_path_factory.mktemp("private") / "project"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LD_LIBRARY_PATH", str(toolchain.target_folder() / "lib"))
        project.recorded = project.record("--arch", "sm75", run=["jit.py", IDIOMS])
    assert project.recorded.status == 0, project.recorded.err
    project.manifest = project.built("sm75")
    return project


@pytest.fixture
def moved(built, tmp_path, install_cudart):
    """The program and its wheels in another folder, as on another machine."""
    project = Project(shutil.copytree(built.folder, tmp_path / "else where é"))
    project.site = project.folder / built.site.name
    install_cudart(12, project.site)
    return project


@pytest.fixture(scope="session")
def own_toolkit(tmp_path_factory, toolchain):
    """The variables of a machine that has compilers, whatever this one has."""
    home = tmp_path_factory.mktemp("cuda")
    (home / "bin").mkdir()
    (home / "include").symlink_to(toolchain.target_folder() / "include")
    (home / "lib64").symlink_to(toolchain.target_folder() / "lib")
    tools = {"nvcc": toolchain.nvcc_command(), "c++": [toolchain.host.tool("g++")]}
    for name, command in (tools | {"cuobjdump": [toolchain.tool("cuobjdump")]}).items():
        (home / "bin" / name).write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
        (home / "bin" / name).chmod(0o755)
    return {"CUDA_HOME": str(home), "PATH": f"{home}/bin:{os.defpath}", "LD_LIBRARY_PATH": str(home / "lib64")}
