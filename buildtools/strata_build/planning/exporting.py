"""Runs the exporter for one arch."""

import functools
import importlib.util
import json
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from strata_build.errors import BuildError
from strata_build.execution.lending import PACKAGES, lend_packages
from strata_build.execution.processes import Children
from strata_build.planning.requests import Exported
from strata_build.project import SHIPPED_PROJECT, Project
from strata_build.store import Entry, Store, digest, key_of
from strata_build.toolchains import LockedPython
from strata_matrix import CURRENT_TRITON, PLATFORMS, Arch

Wanted = tuple[str, tuple[str, ...]]  # a kernel, and the functions that are passed to it as constants
Exports = dict[Wanted, Exported | str]  # or why it could not be exported


def wanted(function: str, *values: Any) -> Wanted:
    return function, tuple(sorted(set(_references(list(values)))))


def _references(encoded: Any) -> Iterator[str]:
    if isinstance(encoded, dict):
        for key, item in encoded.items():
            yield from [item] if key == "function" and len(encoded) == 1 and ":" in str(item) else _references(item)
    elif isinstance(encoded, list):
        for item in encoded:
            yield from _references(item)


def export_kernels(
    project: Project, arch: Arch, kernels: Iterable[Wanted], store: Store, children: Children
) -> Exports:
    if not (listed := sorted(set(kernels))):
        return {}

    def make() -> Entry:
        return Entry({}, _run_exporter(project, arch, listed, children))

    # Anyone else's modules may read anything as they are imported. Ours read only our sources and the locked Triton.
    if project.folder == SHIPPED_PROJECT:
        locked = LockedPython(PLATFORMS[arch.platform])
        runs_on = [locked.component.identity, locked.triton(CURRENT_TRITON).identity]
        entry = store.produce(key_of("exports", runs_on, _own_sources(), arch.number, listed), make)
    else:
        entry = make()
    answers = json.loads(entry.data)
    return {kernel: answer.get("error") or Exported(**answer) for kernel, answer in zip(listed, answers, strict=True)}


@functools.cache
def _own_sources() -> list[tuple[str, str]]:
    return sorted(
        (str(path.relative_to(folder.parent)), digest(path.read_bytes()))
        for folder in PACKAGES.values()
        for path in folder.rglob("*")
        if path.suffix in (".py", ".json")
    )


def _run_exporter(project: Project, arch: Arch, listed: list[Wanted], children: Children) -> bytes:
    # A project's modules need the environment that they were written for. Without Triton in it, they need none.
    if project.folder != SHIPPED_PROJECT and importlib.util.find_spec("triton"):
        python, env = [sys.executable, "-P"], dict(os.environ)
        env = {
            name: value for name, value in env.items() if not name.startswith(("TRITON_INTERPRET", "STRATA_KERNELS"))
        }
    else:
        locked = LockedPython(PLATFORMS[arch.platform])
        python, env = locked.command(), locked.env(CURRENT_TRITON)
    with tempfile.TemporaryDirectory(prefix="strata-") as name:
        work = Path(name)
        inherited = map(os.path.abspath, filter(None, env.get("PYTHONPATH", "").split(os.pathsep)))
        env |= {"PYTHONPATH": os.pathsep.join([str(lend_packages(work)), *inherited]), "CUDA_VISIBLE_DEVICES": ""}
        paths = [str(path) for path in (project.folder, *project.import_paths)]
        request = {"arch": arch.number, "paths": paths, "kernels": listed}
        (work / "request.json").write_text(json.dumps(request), encoding="utf-8")
        command = [*python, "-B", "-m", "strata_build.planning.export_child"]
        status, output = children.run(command, cwd=work, env=env, name=f"Importing the project for {arch}")
        if status:
            raise BuildError(f"Exporting the project's kernels for {arch} failed:\n{output[-1500:]}")
        return (work / "result.json").read_bytes()
