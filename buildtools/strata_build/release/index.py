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
    # Cells first: an installer that reads the index meanwhile never meets a pin that it cannot satisfy.
    for folder, own in sorted(hosted.items(), key=lambda item: not item[1][0].cell):
        files[folder / "index.html"] = _page(f"Links for {folder.name}", map(_wheel_link, own))
    names = [folder.name for folder in hosted]
    files[out / "index.html"] = _page("Packages", (_link(name, {"href": f"{quote(name)}/"}) for name in names))
    write_atomically(files)
    return names


def _check_addable(wheel: WheelFile, hosted: Path) -> None:
    if changed := wheel.unlike_record():
        raise BuildError(f"{wheel} does not match its RECORD ({changed[0]}). Build it again.")
    if hosted.exists() and digest(hosted.read_bytes()) != wheel.sha256:
        raise BuildError(
            f"The index already has {wheel} with other bytes, and users may have pinned its hash. "
            f"Release a new version, or delete {hosted} first."
        )


def _wheel_link(wheel: WheelFile) -> str:
    metadata = f"sha256={digest(wheel.metadata_bytes)}"
    attributes = {"href": f"{quote(wheel.path.name)}#sha256={wheel.sha256}", "data-core-metadata": metadata}
    if python := wheel.metadata.get("requires_python"):
        attributes["data-requires-python"] = python
    return _link(wheel.path.name, attributes)


def _link(text: str, attributes: dict[str, str]) -> str:
    written = " ".join(f'{name}="{escape(value)}"' for name, value in attributes.items())
    return f"<a {written}>{escape(text)}</a><br>\n"


def _page(title: str, links: Iterable[str]) -> bytes:
    return _PAGE.format(title=escape(title), links="".join(links)).encode()
