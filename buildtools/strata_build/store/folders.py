"""Where the build keeps what outlives it."""

import os
from pathlib import Path


def _user_folder(variable: str, name: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get(variable) or cache / "strata-build" / name).expanduser().absolute()


def store_folder() -> Path:
    return _user_folder("STRATA_BUILD_STORE", "store")


def toolchains_folder() -> Path:
    return _user_folder("STRATA_BUILD_TOOLCHAINS", "toolchains")
