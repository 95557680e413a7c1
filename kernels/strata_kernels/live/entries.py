"""What a compile leaves in the local cache: an image with a manifest of its own, as in a wheel, or a refusal."""

from __future__ import annotations

import json

from strata_kernels.format.entries import Variant
from strata_kernels.format.manifest import FILE_NAME, Manifest
from strata_kernels.runtime.local_cache import CacheEntry
from strata_matrix.tuples import NamedTuple

PROJECT = "live"
STAGES = "stages/"
FOR_REPLAY = "replay/"  # the old card's PTX, assembled for the GPU that stands in for it. Its hash follows
_REFUSAL = "refusal.json"


class LiveManifest(Manifest):
    """It has one variant. Its entry is in memory, so the cache may drop the file."""

    wraps_integers = True  # as in Triton, where an annotation is too narrow. No other variant could take the value

    def __init__(self, entry: CacheEntry) -> None:
        self._entry = entry
        super().__init__(entry.key)

    def image_of(self, variant: Variant, *, replayed: bool) -> tuple[str, str]:
        for file in self._entry.parts:
            if replayed and file.startswith(FOR_REPLAY):
                return file, file.removeprefix(FOR_REPLAY)
        return super().image_of(variant, replayed=replayed)

    def stages(self) -> dict[str, str]:
        files = [file for file in self._entry.parts if file.startswith(STAGES)]
        return {file.removeprefix(STAGES): self._read(file).decode() for file in files}

    def _open(self) -> bytes:
        return self._read(FILE_NAME)

    def _read(self, file: str) -> bytes:
        return self._entry.read(file)


class LiveImage(NamedTuple):
    manifest: LiveManifest
    variant: Variant


class Refusal(NamedTuple):
    """The first fields are those of the driver's RefusedError."""

    reason: str
    shared: int | None = None
    by_launcher: bool = False
    is_hopeless: bool = False
    way_out: str | None = None  # a sentence on the oldest arch that would do, once that has been found

    def parts(self) -> dict[str, bytes]:
        return {_REFUSAL: json.dumps(self).encode()}


Outcome = LiveImage | Refusal
NEEDLESS = Refusal("is too heavy to stand a chance", is_hopeless=True)  # so it was not even compiled


def outcome_in(entry: CacheEntry) -> Outcome:
    if _REFUSAL in entry.parts:
        return Refusal(*json.loads(entry.read(_REFUSAL)))
    manifest = LiveManifest(entry)
    return LiveImage(manifest, manifest.variants()[0])
