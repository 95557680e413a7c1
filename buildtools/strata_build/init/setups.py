"""What a setup.py says of its package, and its extensions as tables of a project's settings."""

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from strata_build.errors import InputError
from strata_build.init.extension_tables import FoundExtensions, GivenExtension, table_for
from strata_kernels.format.signature import Json
from strata_matrix import Arch, cells_for

_TIME_LIMIT = 300
_BY_HAND = "pass --no-setup, and write [extension.NAME] yourself."


class SetupPackage(NamedTuple):
    name: str
    version: str | None
    modules: list[str]  # its top-level ones
    root: str  # the folder that holds them, unless that is setup.py's own


def package_of_setup(folder: Path, arch: Arch, torch: str) -> SetupPackage | None:
    found = _run_setup(folder, arch, torch).get("package")
    return SetupPackage(**found) if found and isinstance(found["name"], str) else None


def extensions_of_setup(folder: Path, archs: Sequence[Arch], torch: str) -> FoundExtensions:
    """A setup.py may choose its sources and flags by the GPU, so it is run once for each arch."""
    result = FoundExtensions()
    found: defaultdict[str, dict[Arch, Json]] = defaultdict(dict)
    failures: defaultdict[str, list[Arch]] = defaultdict(list)
    guesses: list[str] = []
    for arch in archs:
        answer = _run_setup(folder, arch, torch)
        guesses = list(dict.fromkeys([*guesses, *answer["guesses"]]))
        if "error" in answer:
            failures[answer["error"]].append(arch)
            continue
        result.foreign = list(dict.fromkeys([*result.foreign, *answer["foreign"]]))
        for extension in answer["extensions"]:
            table, specific = table_for(GivenExtension(**extension), folder, result.notes)
            found[extension["name"]][arch] = table | {"arch-specific": arch.number in specific}
    unknown = f"init runs it with a stand-in for torch, which does not know {', '.join(guesses)}"
    if failures and not (found or result.foreign):
        stopped = f"{folder / 'setup.py'} stopped with: {next(iter(failures))}"
        if "ModuleNotFoundError" in stopped:
            raise InputError(f"{stopped}\nInstall that beside strata-build. Or {_BY_HAND}")
        if guesses:
            raise InputError(f"{stopped}\nThe file may be sound, since {unknown}. So {_BY_HAND}")
        raise InputError(f"{stopped}\nFix that. Or {_BY_HAND}")
    result.notes += [f"For {_names(each)}, setup.py stopped with: {error}" for error, each in failures.items()]
    if guesses:
        result.notes.append(f"Check the tables against setup.py: {unknown}, and so answered as if with nothing.")
    for name, tables in found.items():
        result.archs[name], result.tables[name] = _for_all_archs(name, tables, archs, result.notes)
    result.notes = list(dict.fromkeys(result.notes))
    return result


def _run_setup(folder: Path, arch: Arch, torch: str) -> Json:
    """As setup_child.py writes it."""
    cuda = cells_for([arch])[-1].cuda.version
    with tempfile.TemporaryDirectory(prefix="strata-") as name:
        out = Path(name, "extensions.json")
        nvcc = Path(name, "bin/nvcc")
        nvcc.parent.mkdir()
        nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {cuda}, V{cuda}.0'\n", encoding="utf-8")
        nvcc.chmod(0o755)
        env = {"CUDA_HOME": name, "PATH": os.pathsep.join([str(nvcc.parent), *os.get_exec_path()])}
        env |= {"TORCH_CUDA_ARCH_LIST": "{}.{}".format(*divmod(arch.number, 10)), "PYTHONDONTWRITEBYTECODE": "1"}
        child = Path(__file__).with_name("setup_child.py")
        try:
            ran = subprocess.run(
                [sys.executable, "-P", str(child), str(out), torch, str(cuda), str(arch.number)],
                cwd=folder,
                env=os.environ | env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_TIME_LIMIT,
            )
        except subprocess.TimeoutExpired:
            raise InputError(f"{folder / 'setup.py'} ran for over {_TIME_LIMIT} s. Shorten it, or {_BY_HAND}") from None
        if out.exists():
            return dict(json.loads(out.read_bytes()))
    return {"error": os.fsdecode(ran.stderr).strip().rpartition("\n")[2] or "no message", "guesses": []}


def _for_all_archs(
    name: str, tables: dict[Arch, Json], archs: Sequence[Arch], notes: list[str]
) -> tuple[list[Arch], Json]:
    """Only nvcc's flags can differ by arch in one table. Where more does, the largest group of archs is kept."""
    groups: defaultdict[str, list[Arch]] = defaultdict(list)
    for arch, table in tables.items():
        common = table | {"flags": None, "arch-specific": None, "sources": sorted(table["sources"])}
        groups[json.dumps(common)].append(arch)
    kept = max(reversed(groups.values()), key=len)
    if others := [arch for arch in tables if arch not in kept]:
        notes.append(
            f"{name} has other sources, defines or host flags for {_names(others)}, so it is left out there. Choose "
            "among them with __CUDA_ARCH__, and then remove its `only-arch`."
        )
    by_flags: defaultdict[tuple[str, ...], list[Arch]] = defaultdict(list)
    for arch in kept:
        by_flags[tuple(tables[arch]["flags"])].append(arch)
    rules = [{"when": {"arch": _names(each)}, "flags": list(flags)} for flags, each in by_flags.items() if flags]
    return kept, tables[kept[0]] | {
        "flags": rules if len(by_flags) > 1 else tables[kept[0]]["flags"],
        "arch-specific": any(tables[arch]["arch-specific"] for arch in kept),
        "only-arch": _names(kept) if len(kept) < len(archs) else "",
    }


def _names(archs: Sequence[Arch]) -> str:
    return " ".join(map(str, archs))
