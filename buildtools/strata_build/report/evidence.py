"""The levels that test runs wrote. A level counts only for the wheel that was tested."""

import contextlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from strata_build.errors import InputError
from strata_build.project.text import read_text
from strata_build.release.wheel_files import WheelFile
from strata_build.store.files import write_atomically

# Of several runs of one wheel the last in this order stands, so no pass hides a failure.
LEVELS = ("untested", "inspected", "interpreted", "simulated", "replayed", "native", "failed")


@dataclass(frozen=True)
class Run:
    path: Path
    cell: str
    kernels: dict[str, str]
    wheel_sha256: str | None


def read_runs(folders: Iterable[Path]) -> list[Run]:
    return [_read_run(path) for folder in folders for path in sorted(folder.rglob("*.json"))]


def _read_run(path: Path) -> Run:
    try:
        document = json.loads(read_text(path))
    except ValueError:
        document = None
    match document:
        case {"format": 1, "cell": str(cell), "kernels": dict(kernels)} if all(
            level in LEVELS for level in kernels.values()
        ):
            return Run(path, cell, kernels, document.get("wheel_sha256"))
    raise InputError(f"{path} is not an evidence file of format 1. Run the tests again, or remove it.")


def write_run(wheel: WheelFile, name: str, kernels: dict[str, str]) -> Path:
    """Writes where `report` looks by default. What `verify` found for an earlier build of the cell is removed."""
    folder = wheel.path.parent / "evidence"
    stem = f"{wheel.name}-{wheel.version}"
    for earlier in folder.glob(f"{stem}-verify-*.json"):
        with contextlib.suppress(InputError, OSError):  # `report` says what is wrong with such a file
            if _read_run(earlier).wheel_sha256 != wheel.sha256:
                earlier.unlink()
    document = {"format": 1, "cell": str(wheel.cell), "wheel_sha256": wheel.sha256, "kernels": kernels}
    path = folder / f"{stem}-{name}.json"
    write_atomically({path: f"{json.dumps(document, indent=2)}\n".encode()})
    return path


def levels_for(wheel: WheelFile, runs: Sequence[Run]) -> tuple[dict[str, str], list[str]]:
    """Each tested kernel's level, and notes on the runs that could not be tied to this wheel."""
    levels: dict[str, str] = {}
    notes = []
    for run in (run for run in runs if run.cell == str(wheel.cell)):
        if run.wheel_sha256 is None:
            notes.append(f"{run.path.name} names no wheel, so its levels may be those of another build of {run.cell}.")
        elif run.wheel_sha256 != wheel.sha256:
            notes.append(f"{run.path.name} is ignored: it comes from another build of {run.cell}. Test this one.")
            continue
        levels |= {name: max(level, levels.get(name, level), key=LEVELS.index) for name, level in run.kernels.items()}
    return levels, notes
