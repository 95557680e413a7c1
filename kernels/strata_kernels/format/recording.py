"""A recording's lines, and their one writer. Each is whole in itself, so that files merge by concatenation."""

import base64
import functools
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import ClassVar

from strata_kernels.format.privacy import public_config, public_recipes, public_settings
from strata_kernels.format.signature import Constants, Json, Signature, canonical

FORMAT = 2
LATER_FORMAT = 3  # a line has the oldest format that can say it. Proved graphs and compiler runs need this one
SIGNATURE = "$signature"  # the key of a config's `types`

Recipe = Json  # how a build gets hold of a function that it cannot import by name
Folder = str | dict[str, str]  # a path in the project, {"package": ..., "path": ...} or {"embedded": ...}


@dataclass(frozen=True, kw_only=True)
class _Line:
    archs: frozenset[str] = frozenset()
    origin: str = ""  # the file and line that it was read from

    @property
    def _listed_archs(self) -> list[str]:
        return sorted(self.archs, key=lambda name: int(name[2:]))


@dataclass(frozen=True)
class RecordedConfig:
    values: Constants
    types: Signature = field(default_factory=dict)  # those that its pre_hook or inner heuristics change

    def as_json(self) -> Json:
        return self.values | {SIGNATURE: self.types} if self.types else self.values


@dataclass(frozen=True)
class Launch(_Line):
    function: str
    signature: Signature
    constants: Constants
    configs: tuple[RecordedConfig, ...]
    settings: dict[str, str] | None  # Triton's; format 1 does not tell
    key: Constants = field(default_factory=dict)  # the autotuner's
    made: dict[str, Recipe] = field(default_factory=dict)
    site: str = ""
    grid: frozenset[str] = frozenset()  # the constants that its grid function read

    @property
    def torch(self) -> str | None:
        """The release whose torch.compile made the kernel, if one did."""
        return self.made.get(self.function, {}).get("torch")

    @functools.cached_property
    def merge_key(self) -> str:
        configs = [config.as_json() for config in self.configs]
        return canonical([self.function, self.constants, self.key, self.signature, configs, self.settings, self.made])

    @property
    def free(self) -> frozenset[str]:
        """The constants that may have other values: its grid follows them, or its autotuner tries several."""
        first, *others = (config.values for config in self.configs)
        return self.grid | {name for other in others for name in other if other[name] != first.get(name)}

    def candidates(self) -> Iterator[tuple[Constants, Signature]]:
        return ((config.values, self.signature | config.types) for config in self.configs)

    def public(self) -> "Launch":
        """Without what tells of the machine that recorded it."""
        return replace(
            self,
            configs=tuple(replace(config, values=public_config(config.values)) for config in self.configs),
            settings=self.settings and public_settings(self.settings),
            made=public_recipes(self.made),
            # A package that is loaded by path may be named after that path.
            site=os.path.basename(self.site) if os.path.isabs(self.site) else self.site,
        )

    def line(self) -> str:
        row: Json = {
            "format": 1 if self.settings is None else FORMAT,
            "function": self.function,
            "archs": self._listed_archs,
            "constants": self.constants,
            "key": self.key,
            "signature": self.signature,
            "configs": [config.as_json() for config in self.configs],
        }
        row |= {} if self.settings is None else {"settings": self.settings}
        row |= {"made": self.made} if self.made else {}
        row |= {"site": self.site, "grid": sorted(self.grid)} if self.site else {}
        return json.dumps(row)


@dataclass(frozen=True)
class InductorNote(_Line):
    """What torch.compile needs beside its kernels: the card that it generated code for, or an entry of its cache."""

    part: str
    name: str
    guards: str  # one key may have several entries, for different sizes
    torch: str
    data: bytes = b""  # compressed

    @property
    def merge_key(self) -> tuple[str, ...]:
        return self.part, self.name, self.guards, self.torch

    @property
    def is_unproved(self) -> bool:
        """A graph of format 2. It also holds its recorder's environment, paths and source."""
        return self.part not in ("card", "graph")

    def line(self) -> str:
        version = LATER_FORMAT if self.part == "graph" else FORMAT
        row = {"format": version, "inductor": self.part, "archs": self._listed_archs, "name": self.name}
        row |= {"guards": self.guards, "torch": self.torch, "data": base64.b64encode(self.data).decode()}
        return json.dumps(row)


@dataclass(frozen=True)
class CompiledSource(_Line):
    """What nvcc or the host's compiler builds. `COMPILED_SOURCES` lists the kinds."""

    MARK: ClassVar[str]  # the key that tells it in a file
    SCHEMA: ClassVar[str]

    @classmethod
    def from_row(cls, row: Json) -> "CompiledSource":
        raise NotImplementedError

    @property
    def subject(self) -> str:
        raise NotImplementedError

    @property
    def merge_key(self) -> tuple[str, ...]:
        raise NotImplementedError

    @property
    def parts(self) -> list[tuple[str, ...]]:
        """The merge keys of the lines that it makes needless."""
        return []

    def line(self) -> str:
        raise NotImplementedError


@dataclass(frozen=True)
class ExtensionCall(CompiledSource):
    """A call of torch's or TVM-FFI's `load` or `load_inline`. Its files and flags name each folder by a link."""

    MARK = "extension"
    SCHEMA = "extension.schema.json"

    name: str
    loader: str
    call: str  # a hash of its arguments
    folders: list[Folder]  # where the links folder0, folder1 and so on lead
    sources: list[str]
    include: list[str]  # the links that are on the include path
    forced: list[str]  # files that flags include in every source
    included: list[str]  # files that an inline source includes by their whole path
    flags: list[str]  # nvcc's
    host_flags: list[str]
    specific: list[int]  # the archs for which it asks for a target such as sm_90a
    torch: str
    texts: dict[str, str]  # the sources that the loader makes of the call's strings
    embedded: dict[str, str]  # files that are neither in the project nor in a package

    @classmethod
    def from_row(cls, row: Json) -> "ExtensionCall":
        return cls(row["extension"], **{key: row[key] for key in row if key not in ("format", "extension", "archs")})

    @property
    def subject(self) -> str:
        return f"the extension {self.name}"

    @property
    def reads(self) -> list[str]:
        return [*self.sources, *self.forced, *self.included]

    @property
    def merge_key(self) -> tuple[str, ...]:
        """Another torch may write an inline source otherwise, and either will do."""
        return self.name, canonical([self.call, self.folders, self.specific, self.embedded])

    def line(self) -> str:
        rest = {name: value for name, value in asdict(self).items() if name not in ("name", "archs", "origin")}
        return json.dumps({"format": FORMAT, "extension": self.name, "archs": self._listed_archs} | rest)


@dataclass(frozen=True)
class RecordedCompile:
    """One source of a compiler's command. Its flags name each folder by a link, and the source is in `folder0`."""

    tool: str
    product: str
    source: str
    flags: list[str]
    folders: list[Folder]
    include: list[str]
    forced: list[str]
    embedded: dict[str, str]

    @property
    def merge_key(self) -> str:
        """A generated source's name may be drawn at random."""
        files = {"" if name.endswith(f"/{self.source}") else name: text for name, text in self.embedded.items()}
        return canonical([self.tool, self.product, "" in files or self.source, self.flags, self.folders, files])


@dataclass(frozen=True)
class RecordedLink:
    tool: str
    flags: list[str]
    packaged: list[dict[str, str]]  # the libraries that Python packages hold


@dataclass(frozen=True)
class CompilerRun(CompiledSource):
    """A run of nvcc, or a link with the compiles that made its objects."""

    MARK = "compiles"
    SCHEMA = "compiler_run.schema.json"

    compiles: tuple[RecordedCompile, ...]
    link: RecordedLink | None = None

    @classmethod
    def from_row(cls, row: Json) -> "CompilerRun":
        link = RecordedLink(**row["link"]) if "link" in row else None
        return cls(tuple(RecordedCompile(**each) for each in row["compiles"]), link)

    @property
    def subject(self) -> str:
        return f"a compile of {self.name}"

    @property
    def parts(self) -> list[tuple[str, ...]]:
        return [CompilerRun((each,)).merge_key for each in self.compiles if self.link]

    @property
    def name(self) -> str:
        return self.compiles[0].source

    @property
    def merge_key(self) -> tuple[str, ...]:
        return *(each.merge_key for each in self.compiles), canonical(self.link and asdict(self.link))

    def line(self) -> str:
        row: Json = {"format": LATER_FORMAT, "compiles": list(map(asdict, self.compiles)), "archs": self._listed_archs}
        return json.dumps(row | ({"link": asdict(self.link)} if self.link else {}))


COMPILED_SOURCES: tuple[type[CompiledSource], ...] = (ExtensionCall, CompilerRun)
Line = Launch | InductorNote | CompiledSource


class RecordingWriter:
    """Appends to a recording that other processes may share. A line that it has written is not repeated."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._written: set[str] = set()

    def append(self, line: Line, arch: str) -> None:
        """One write, at once, so that a process that crashes loses nothing."""
        line = replace(line, archs=frozenset({arch}))
        if (text := line.line()) in self._written:
            return
        self._written.add(text)
        public = line.public() if isinstance(line, Launch) else line
        with open(self._path, "ab", buffering=0) as file:
            file.write(f"\n{public.line()}\n".encode())  # the blank line ends a last line that was left open
