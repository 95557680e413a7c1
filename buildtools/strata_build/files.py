"""Writing a file so that it is either whole or as it was."""

import os
import uuid
from collections.abc import Mapping
from pathlib import Path


def write_atomically(files: Mapping[Path, bytes]) -> None:
    """No file is replaced until all of them have been written."""
    partial = {path: path.with_name(f".{uuid.uuid4().hex}.partial") for path in files}
    try:
        for path, data in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            partial[path].write_bytes(data)
        for path in files:
            os.replace(partial[path], path)
    finally:
        for leftover in filter(os.path.lexists, partial.values()):
            leftover.unlink()
