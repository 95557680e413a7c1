"""Installs locked conda-forge packages. A process of its own, so that rattler's threads end with it."""

import asyncio
import json
import os
import sys
from pathlib import Path
from typing import cast

import rattler

# A mirror's URL, or a local folder, may stand in for the channel: the hashes decide what is accepted.
CHANNEL = os.environ.get("STRATA_BUILD_CONDA_CHANNEL") or "conda-forge"


class _Reporter:
    """rattler skips the callbacks that its reporter lacks."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.done = 0

    def on_link_start(self, operation: int, package_name: str) -> int:
        self.done += 1
        print(f"[{self.done}/{self.total}] {package_name}", flush=True)
        return operation


def _record(file: str, sha256: str) -> rattler.RepoDataRecord:
    subdir, file_name = file.split("/")
    name, version, build = file_name.removesuffix(".conda").removesuffix(".tar.bz2").rsplit("-", 2)
    package = rattler.PackageRecord(name, version, rattler.BuildString(build), 0, subdir, sha256=bytes.fromhex(sha256))
    base = rattler.Channel(CHANNEL).base_url
    return rattler.RepoDataRecord(package, file_name, base + file, base)


def main() -> None:
    request = json.loads(sys.argv[1])
    records = [_record(**package) for package in request["packages"]]
    # A Windows package's files cannot take a Linux path.
    subdir = next((each.subdir for each in records if each.subdir != "noarch"), None)
    install = rattler.install(
        records,
        request["prefix"],
        cache_dir=Path(request["cache"]),
        platform=rattler.Subdir(subdir) if subdir else None,
        execute_link_scripts=False,
        show_progress=False,
        reporter=cast(rattler.InstallerReporter, _Reporter(len(records))),
    )
    try:
        asyncio.run(install)
    except Exception as error:
        sys.exit(str(error))
    os._exit(0)  # one of rattler's threads can abort a Python that is shutting down


if __name__ == "__main__":
    main()
