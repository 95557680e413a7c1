"""Finds the output of a compiler's command in the wheels, and proves that the command would give it."""

import functools
import json
import os
from collections.abc import Iterator, Sequence

from strata_kernels import __version__
from strata_kernels.errors import MissError, UnsupportedError
from strata_kernels.format.compiler_runs import DUMPS, CompilerStep, Details, Reads, path_of
from strata_kernels.format.digests import digest, digest_of_file
from strata_kernels.format.entries import Library
from strata_kernels.format.manifest import Manifest
from strata_kernels.format.sources import SourceReader
from strata_kernels.interop.compilers.commands import Command
from strata_kernels.interop.compilers.steps import Compile, link_step, public_text
from strata_kernels.interop.extensions.hidden_headers import folders_from_environment
from strata_kernels.runtime.kinds import COMPILER_RUN
from strata_matrix import Version
from strata_matrix.tuples import NamedTuple

_MOST_SHOWN = 6


class Served(NamedTuple):
    row: Library
    data: bytes
    read: list[str]  # the headers that the compiler would read, apart from the toolchain's
    said: str


class HeldRuns:
    def __init__(self, manifests: Sequence[Manifest], driver: Version | None) -> None:
        self._manifests = manifests
        self._driver = driver
        self._reader = SourceReader()
        self._digest = functools.cache(digest_of_file)

    def serve(self, command: Command) -> Served:
        """Raises MissError, which says what differs."""
        compiles = [Compile(command, source) for source in command.sources]
        steps = [each.step for each in compiles]
        steps += [link_step(command, compiles)] if command.product == "library" else []
        errors: list[MissError] = []
        for manifest in self._manifests:
            for row in manifest.libraries(steps[-1].key, by_prefix=True):
                try:
                    return self._proved(manifest, row, compiles)
                except MissError as error:
                    errors.append(error)
        raise errors[0] if errors else self._unknown(steps)

    def answers(self) -> dict[str, str] | None:
        """What the compilers that built the wheels say."""
        return next((details.answers for _, details in self._all()), None)

    def dump(self, flag: str, path: str) -> str | None:
        """What cuobjdump says of a cubin from the wheels."""
        short = next((short for short, long in DUMPS.items() if flag in (short, long)), "")
        sha256 = self._digest(path)
        found = ((manifest, row) for manifest in self._manifests for row in _rows(manifest) if row.sha256 == sha256)
        return next((_details(manifest, row).dumps.get(short) for manifest, row in found), None)

    def needed(self) -> set[str]:
        """The sonames that the wheels' libraries link."""
        return {soname for manifest in self._manifests for row in _rows(manifest) for soname in row.needed}

    def projects_with(self, names: set[str]) -> set[str]:
        """Those that hold a compile of a source with one of these names."""
        held = self._all() if names else ()
        return {each.project for each, details in held if any(step.name in names for step in details.steps)}

    def _all(self) -> Iterator[tuple[Manifest, Details]]:
        for manifest in self._manifests:
            yield from ((manifest, _details(manifest, row)) for row in _rows(manifest) if not row.left_out)

    def _proved(self, manifest: Manifest, row: Library, compiles: Sequence[Compile]) -> Served:
        if row.left_out:
            raise UnsupportedError(f"{row.label} is not built for {manifest.cell}: {row.left_out}")
        if reason := self._why_not(manifest, row):
            raise MissError(f"{row.label} from {_wheel(manifest)} cannot run: {reason}.")
        read = []
        for given, attached in zip(compiles, row.attached[1:], strict=True):
            reads = Reads(*json.loads(manifest.read(*attached)))
            if difference := next(self._differences(given, reads), None):
                raise MissError(
                    f"{given.step.name} would not be compiled as it was for {_wheel(manifest)}: {difference}.",
                    command=_record(manifest),
                )
            read += [path_of(file, given.folders) for file in reads.files]
        return Served(row, manifest.read(row.file, row.sha256), read, _details(manifest, row).said)

    def _why_not(self, manifest: Manifest, row: Library) -> str | None:
        if self._driver and self._driver < Version.parse(row.driver_floor):
            return f"it needs a driver for CUDA {row.driver_floor}, and this one has {self._driver}"
        if manifest.toolchain.get("strata-kernels") == __version__:
            return None
        from strata_kernels.runtime.recall import why_recalled

        return why_recalled(manifest, row, None)

    def _differences(self, given: Compile, reads: Reads) -> Iterator[str]:
        for file, sha256 in reads.files.items():
            path = path_of(file, given.folders)
            try:
                if self._digest(path) != sha256 and digest(public_text(self._reader.read(path).data)) != sha256:
                    yield f"{path} differs"
            except OSError as error:
                yield f"{path} cannot be read ({error.strerror})"
        present = set(reads.places(given.include, given.folders, self._reader))
        for file in sorted(present.symmetric_difference(reads.present)):
            yield f"{path_of(file, given.folders)} is {'new' if file in present else 'gone'}"
        for folder in folders_from_environment():
            hidden = (os.path.join(folder, name) for name in reads.names if self._reader.has(folder, name))
            yield from (f"the compiler may read {path}, since a variable such as CPATH names it" for path in hidden)

    def _unknown(self, steps: Sequence[CompilerStep]) -> MissError:
        """It compares the first step that is not held with the nearest that is."""
        held = [(manifest, step) for manifest, details in self._all() for step in details.steps]
        known = {step.key for _, step in held}
        wanted = next((step for step in steps if step.key not in known), steps[-1])

        def distance(pair: tuple[Manifest, CompilerStep]) -> tuple[bool, bool, int]:
            other = pair[1]
            return other.inputs != wanted.inputs, other.name != wanted.name, len({*other.flags} ^ {*wanted.flags})

        subject = f"{wanted.tool}'s {wanted.product} from {wanted.name}"
        alike = [pair for pair in held if pair[1][:2] == wanted[:2]]
        manifest, nearest = min(alike, key=distance, default=(next(iter(self._manifests), None), None))
        if not manifest:
            return MissError(
                f"No active wheel suits this machine, so none has {subject}.", command="strata-kernels doctor"
            )
        if not nearest or all(distance((manifest, nearest))):
            return MissError(f"{subject} is not in {_wheel(manifest)}.", command=_record(manifest))
        differences = " and ".join(_step_differences(wanted, nearest))
        return MissError(f"{subject} is not in {_wheel(manifest)}: {differences}.", command=_record(manifest))


def _step_differences(wanted: CompilerStep, held: CompilerStep) -> Iterator[str]:
    if wanted.inputs != held.inputs:
        yield "its source differs" if wanted.inputs[0].startswith(".") else "its inputs differ"
    added = [flag for flag in wanted.flags if flag not in held.flags][:_MOST_SHOWN]
    lacking = [flag for flag in held.flags if flag not in wanted.flags][:_MOST_SHOWN]
    if added:
        yield f"it has {' '.join(added)}"
    if lacking:
        yield f"it lacks {' '.join(lacking)}"
    if wanted.flags != held.flags and not added and not lacking:
        yield "its flags are in another order"


def _rows(manifest: Manifest) -> list[Library]:
    return [row for row in manifest.libraries() if row.kind == COMPILER_RUN.name]


def _details(manifest: Manifest, row: Library) -> Details:
    return Details.parse(manifest.read(*row.attached[0]))


def _wheel(manifest: Manifest) -> str:
    return f"the {manifest.cell} wheel of {manifest.project} {manifest.version}"


def _record(manifest: Manifest) -> str:
    return f"strata-build record --arch {manifest.cell.arch} --out launches.jsonl -- python WORKLOAD"
