# /// script
# dependencies = ["nox>=2025.2.9"]
# ///
"""Sessions generated from the matrix. `nox --list` names them all."""

import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import nox

ROOT = Path(__file__).parent
SOURCES = [ROOT / folder for folder in ("matrix", "kernels", "buildtools")]
sys.path[:0] = map(str, SOURCES)

from strata_kernels import __version__  # noqa: E402
from strata_matrix import CELLS, Cell  # noqa: E402

PYPROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
BUILD_NEEDS = [*PYPROJECT["project"]["dependencies"], *PYPROJECT["project"]["optional-dependencies"]["build"]]
FROM_CHECKOUT = {"PYTHONPATH": ":".join(map(str, SOURCES))}
DIST = ROOT / "dist"

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["lint", "tests"]


def strata_build(session: nox.Session, *arguments: str) -> None:
    session.run("python", "-m", "strata_build", *arguments, env=FROM_CHECKOUT)


def build(session: nox.Session, cells: Sequence[Cell]) -> None:
    session.install(*BUILD_NEEDS)
    archs = ",".join(dict.fromkeys(cell.arch.name for cell in cells))
    cuda = ["--cuda", str(cells[0].cuda.major)] if len(cells) == 1 else []
    strata_build(session, "wheel", "--arch", archs, *cuda, "--out", str(DIST), *session.posargs)


def test(session: nox.Session, cells: Sequence[Cell]) -> None:
    """The environment is new and holds the wheels, so the checkout's sources play no part."""
    patterns = [f"strata_kernels-{__version__}-*.whl"]
    patterns += [f"strata_kernels_{cell.name.replace('-', '_')}-{__version__}-*.whl" for cell in cells]
    wheels = [next(DIST.glob(pattern), None) for pattern in patterns]
    if None in wheels:
        session.error(
            f"dist/ has no {patterns[wheels.index(None)]}. Run: nox -s {session.name.replace('test', 'build')}"
        )
    session.install("-r", "tests/kernels/requirements.txt", *map(str, wheels))
    for cell in cells:
        evidence = DIST / "evidence" / f"{cell}.json"
        evidence.parent.mkdir(exist_ok=True)
        session.run("pytest", "tests/kernels", "--cell", cell.name, "--evidence", str(evidence), *session.posargs)
    shutil.rmtree(session.virtualenv.location, ignore_errors=True)  # over a gigabyte, and never used again


def add_session(name: str, step: Callable[[nox.Session, Sequence[Cell]], None], cells: Sequence[Cell]) -> None:
    def run(session: nox.Session) -> None:
        step(session, cells)

    run.__doc__ = f"{step.__name__.capitalize()} {', '.join(map(str, cells)) if len(cells) < 3 else 'every cell'}."
    nox.session(name=f"{step.__name__}-{name}", reuse_venv=step is build)(run)


groups: dict[str, list[Cell]] = {}
for each in CELLS:
    groups.setdefault(each.arch.name, []).append(each)
    groups[each.name] = [each]
for group, members in {**groups, "all": list(CELLS)}.items():
    add_session(group, build, members)
    add_session(group, test, members)


@nox.session(reuse_venv=True)
def tests(session: nox.Session) -> None:
    """Run the project's own suite. It needs no GPU."""
    session.install(*BUILD_NEEDS, *nox.project.dependency_groups(PYPROJECT, "tests"))
    session.run("python", "scripts/build_launcher.py", env=FROM_CHECKOUT)
    session.run("pytest", *session.posargs, env=FROM_CHECKOUT)


@nox.session(reuse_venv=True)
def lint(session: nox.Session) -> None:
    """Check style everywhere, and types in the source."""
    session.install(*BUILD_NEEDS, *nox.project.dependency_groups(PYPROJECT, "lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")


@nox.session(name="audit-peers", reuse_venv=True)
def audit_peers(session: nox.Session) -> None:
    """Compare the binary reader with cuobjdump on other projects' wheels. It downloads gigabytes."""
    session.install(*BUILD_NEEDS)
    session.run("python", "scripts/compare_cuobjdump.py", *session.posargs, env=FROM_CHECKOUT)


if __name__ == "__main__":
    nox.main()
