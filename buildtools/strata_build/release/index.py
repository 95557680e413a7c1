"""A static package index (PEP 503), with hashes and each wheel's metadata beside it (PEP 658 and 714)."""

from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from urllib.parse import quote

from strata_build.errors import BuildError
from strata_build.release.wheel_files import WheelFile, find_wheels
from strata_build.store import digest
from strata_build.store.files import write_atomically

_PAGE = """\
<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="pypi:repository-version" content="1.0">
<title>{title}</title>
</head>
<body>
<h1>{title}</h1>
{links}</body>
</html>
"""


def write_index(wheels: Sequence[WheelFile], out: Path) -> list[str]:
    """Adds the wheels to the index in `out`, which keeps its earlier releases. Returns all its projects."""
    for wheel in wheels:
        _check_addable(wheel, out / wheel.name / wheel.path.name)
    for wheel in wheels:
        write_atomically({out / wheel.name / wheel.path.name: wheel.path.read_bytes()})
    folders = sorted({path.parent for path in out.glob("*/*.whl")})
    hosted = {
        folder: own
        for folder in folders
        if (own := [wheel for wheel in find_wheels([folder]) if wheel.name == folder.name])
    }
    files = {Path(f"{wheel.path}.metadata"): wheel.metadata_bytes for own in hosted.values() for wheel in own}
    write_atomically(files | _pages({folder.name: own for folder, own in hosted.items()}, out, None))
    return [folder.name for folder in hosted]


def write_links(wheels: Sequence[WheelFile], out: Path, files_at: str) -> list[str]:
    """Writes the pages alone, for just these wheels. `files_at` is their folder's URL, and may hold {version}."""
    projects: dict[str, list[WheelFile]] = {}
    for wheel in sorted(wheels, key=lambda wheel: (wheel.name, wheel.path.name)):
        _check_addable(wheel, wheel.path)
        projects.setdefault(wheel.name, []).append(wheel)
    write_atomically(_pages(projects, out, files_at))
    return list(projects)


def _pages(projects: dict[str, list[WheelFile]], out: Path, files_at: str | None) -> dict[Path, bytes]:
    # Cells first: an installer that reads the index meanwhile never meets a pin that it cannot satisfy.
    pages = {
        out / name / "index.html": _page(f"Links for {name}", (_wheel_link(wheel, files_at) for wheel in own))
        for name, own in sorted(projects.items(), key=lambda item: not item[1][0].cell)
    }
    return pages | {
        out / "index.html": _page("Packages", (_link(name, {"href": f"{quote(name)}/"}) for name in projects))
    }


def _check_addable(wheel: WheelFile, hosted: Path) -> None:
    if changed := wheel.unlike_record():
        raise BuildError(f"{wheel} does not match its RECORD ({changed[0]}). Build it again.")
    if hosted.exists() and digest(hosted.read_bytes()) != wheel.sha256:
        raise BuildError(
            f"The index already has {wheel} with other bytes, and users may have pinned its hash. "
            f"Release a new version, or delete {hosted} first."
        )


def _wheel_link(wheel: WheelFile, files_at: str | None) -> str:
    folder = f"{files_at.rstrip('/')}/".replace("{version}", quote(str(wheel.version))) if files_at else ""
    attributes = {"href": f"{folder}{quote(wheel.path.name)}#sha256={wheel.sha256}"}
    if not files_at:
        attributes["data-core-metadata"] = f"sha256={digest(wheel.metadata_bytes)}"
    if python := wheel.metadata.get("requires_python"):
        attributes["data-requires-python"] = python
    return _link(wheel.path.name, attributes)


def _link(text: str, attributes: dict[str, str]) -> str:
    written = " ".join(f'{name}="{escape(value)}"' for name, value in attributes.items())
    return f"<a {written}>{escape(text)}</a><br>\n"


def _page(title: str, links: Iterable[str]) -> bytes:
    return _PAGE.format(title=escape(title), links="".join(links)).encode()
