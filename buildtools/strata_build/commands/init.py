"""`strata-build init`."""

import argparse
import contextlib
import json
import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path

from strata_build.commands.arguments import read_archs, read_platforms
from strata_build.errors import InputError
from strata_build.init.cmake import carry_over, find_compile_commands
from strata_build.init.extension_tables import FoundExtensions
from strata_build.init.pyprojects import with_settings
from strata_build.init.settings import RECORDING, NewSettings, torch_to_build_for
from strata_build.init.setups import extensions_of_setup, package_of_setup
from strata_build.init.survey import Survey, survey
from strata_build.init.workflows import COPY, WORKFLOW, Needs, workflow_files
from strata_build.project.extras import library_extras
from strata_build.project.files import OWN_FILE, PYPROJECT, find_settings, read_toml, table_at
from strata_build.project.packages import PythonPackage
from strata_build.project.toml_text import toml_value
from strata_build.store.files import write_atomically
from strata_kernels.runtime.discovery import canonical_name
from strata_matrix import BUILD_PLATFORM, Arch

_UNNAMED = "NAME"  # of an extension that only CMake or Meson knows


def run(args: argparse.Namespace) -> int:
    folder = args.project
    if existing := find_settings(folder):
        what = "has a [tool.strata] already" if existing.name == PYPROJECT else "exists already"
        raise InputError(f"{existing} {what}. Edit it, or move it away to start afresh.")
    platforms = read_platforms(args.platform)
    archs = read_archs(args.arch or ["all"], platforms or (BUILD_PLATFORM,))
    found = survey(folder)
    may_run_setup = (folder / "setup.py").is_file() and not args.no_setup
    package = _package_in(folder, asks_backend=not (found.has_setup or args.no_setup))
    from_setup = package_of_setup(folder, archs[-1], torch_to_build_for()) if may_run_setup and not package else None
    library = package or from_setup
    name = _name(args.name, folder, canonical_name(library.name) if library else None)
    extensions = _extensions(args, found, archs)
    settings = NewSettings(folder, package, from_setup, name, archs, platforms, found, extensions, _workload(args))

    files = {"noxfile.py": _template("noxfile.py.in")} | workflow_files(_needs(settings), args.workflow_from)
    if os.path.lexists(folder / WORKFLOW):
        files.pop(COPY, None)
    if settings.is_recorded:
        files[RECORDING] = ""
    if settings.has_example:
        files["example_kernel.py"] = _template("example_kernel.py.in")
    if not package:
        files[OWN_FILE] = settings.text()
    new = {folder / file: text.encode() for file, text in files.items() if not os.path.lexists(folder / file)}
    if package:
        extras = library_extras(name, archs) if package.extras is not None else {}
        new[(folder / PYPROJECT).resolve()] = with_settings(folder / PYPROJECT, settings.text(), extras)
    write_atomically(new)

    for file in files:
        print(f"{'Wrote' if folder / file in new else 'Kept your own'} {folder / file}")
    if package:
        also = "" if package.extras is None else " and an extra for each arch"
        print(f"Added [tool.strata]{also} to {folder / PYPROJECT}")
    if folder / COPY in new:
        print(
            "For the workflow, set the repository variable STRATA_KERNELS_URL to the address of strata-kernels' wheel."
        )
    for note in _warnings(settings):
        print(f"warning: {note}", file=sys.stderr)
    print("\n  ".join(["Next, in the project's folder:", *_next_steps(settings)]))
    return 0


def _package_in(folder: Path, *, asks_backend: bool) -> PythonPackage | None:
    """A pyproject.toml that only configures tools is no place for our settings.

    Nor is one whose version only a setup.py with CUDA extensions can tell, since running that takes nvcc.
    """
    file = (folder / PYPROJECT).absolute()
    if not file.is_file():
        return None
    package = PythonPackage(file, read_toml(file))
    if package.states_name:
        return package
    if asks_backend and any((folder / name).is_file() for name in ("setup.py", "setup.cfg")):
        with contextlib.suppress(InputError):
            return package if package.version != "0.0.0" else None  # which setuptools gives for none
    return None


def _extensions(args: argparse.Namespace, found: Survey, archs: Sequence[Arch]) -> FoundExtensions:
    folder = args.project
    runs_setup = found.has_setup and not args.no_setup
    extensions = extensions_of_setup(folder, archs, torch_to_build_for()) if runs_setup else FoundExtensions()
    is_built_elsewhere = extensions.foreign or (found.other_build and not extensions.tables)
    if file := args.compile_commands or (is_built_elsewhere and find_compile_commands(folder)):
        carry_over(file, folder, extensions)
    if found.other_build and not (extensions.tables or extensions.foreign):
        extensions.foreign.append(_UNNAMED)
    return extensions


def _workload(args: argparse.Namespace) -> str:
    has_tests = any((args.project / name).is_dir() for name in ("tests", "test"))
    usual = "python -m pytest" if has_tests and not (args.project / "workload.py").exists() else "python workload.py"
    try:
        return shlex.join(shlex.split(args.workload or usual))
    except ValueError as error:
        raise InputError(f"--workload is no command: {error}. Write it as a shell would take it.") from None


def _needs(settings: NewSettings) -> Needs:
    found = settings.found
    requirements = sorted(found.loaders - {"torch"})
    if settings.is_recorded:
        requirements += ["numpy", *(["pytest"] if "pytest" in settings.workload else [])]
    has_triton = found.has_triton or (settings.is_recorded and not settings.has_extensions)
    has_torch = settings.is_recorded
    if not settings.package or settings.extensions.tables or settings.extensions.foreign:
        return Needs(has_torch, has_triton, requirements)  # to install such a package would take nvcc
    if table_at(settings.package.document, "tool.cibuildwheel"):
        build = "pipx run cibuildwheel --output-dir beside"
    else:
        build = "pip wheel --no-deps --wheel-dir beside ."
    return Needs(has_torch, has_triton, [*requirements, "--editable", "."], build)


def _warnings(settings: NewSettings) -> Iterator[str]:
    yield from settings.extensions.notes
    for name in settings.extensions.foreign:
        which = "its extension" if name == _UNNAMED else f'the extension "{name}"'
        builder = settings.found.other_build or "setup.py's own command"
        table = settings.extension_table(name, {"sources": settings.found.cuda_sources or ["FILE.cu"]})
        text = (
            f"init cannot carry over {which}, since {builder} compiles it. Declare it by hand, under the name that "
            f"it is imported by, with all its sources and any `include`, `defines` and `flags`:\n\n{table}"
        )
        if builder == "CMake":
            text += (
                "\nOr build it once with CMAKE_EXPORT_COMPILE_COMMANDS=ON in the environment, remove the settings "
                "that were just written, and run init again with --compile-commands and that build's "
                "compile_commands.json."
            )
        yield text
    if settings.from_setup:
        yield (
            f"{OWN_FILE} states the version {settings.version}, so change it with setup.py's. To let users install the "
            f"kernels as an extra, add each arch to `extras_require`, with that version, as in "
            f'"{settings.first_arch}": ["{settings.name}[{settings.first_arch}]=={settings.version}"].'
        )
    if not (package := settings.package):
        return
    if package.extras is None:
        lines = [
            f"{name} = {toml_value([each])}" for name, each in library_extras(settings.name, settings.archs).items()
        ]
        yield "\n  ".join(
            [f"{PYPROJECT} does not list the extras of {package.name}. Add these where they are:", *lines]
        )
    if not package.modules:
        yield "The package's modules were not found. Name them under `activate-on`, so that their import activates it."
    yield (
        f"Before you publish {package.name} on PyPI, register the name {settings.name} there. Its extras ask for that "
        "name, and would otherwise get a stranger's package."
    )


def _next_steps(settings: NewSettings) -> Iterator[str]:
    arch = settings.first_arch
    if settings.extensions.foreign:
        yield "declare the extension, as the warning above says"
    if settings.is_recorded:
        yield f"strata-build record --arch all   (it runs: {settings.workload})"
    yield f"strata-build wheel . --arch {arch}"
    if settings.found.has_triton:
        yield f"strata-build verify --arch {arch}   (on a GPU)"


def _template(name: str) -> str:
    return (resources.files("strata_build") / "templates" / name).read_text(encoding="utf-8")


def _name(given: str | None, folder: Path, library: str | None) -> str:
    if given is None and library:
        return f"{library}-kernels"
    if given is None:
        stem = canonical_name(re.sub(r"[^A-Za-z0-9]", "-", folder.resolve().name)[:80]) or "my"
        return stem.removesuffix("-kernels") + "-kernels"
    schema = json.loads((resources.files("strata_build") / "project/schema.json").read_bytes())
    if not re.fullmatch(schema["properties"]["cache"]["properties"]["name"]["pattern"], given):
        raise InputError(f"{given!r} cannot name a wheel. Use letters, digits and hyphens: myengine-kernels.")
    if canonical_name(given) == library:
        raise InputError(f"{given} is the package's own name, so the two would replace each other. Choose another.")
    return canonical_name(given)
