"""Wheels with chosen contents and a true RECORD, so that only the intended fault is in them."""

import base64
import hashlib
import zipfile


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_wheel(path, files, record=True):
    if record:
        name = "-".join(path.name.split("-")[:2]) + ".dist-info/RECORD"
        digests = {file: base64.urlsafe_b64encode(hashlib.sha256(data).digest()) for file, data in files.items()}
        rows = [
            f"{file},sha256={digests[file].decode().rstrip('=')},{len(files[file])}" for file in files if file != name
        ]
        files = files | {name: "\n".join([*rows, f"{name},,\n"]).encode()}
    with zipfile.ZipFile(path, "w") as archive:
        for file, data in files.items():
            archive.writestr(file, data)


def change(wheel, suffix, edit, record=True):
    """Edits the first file with this ending. An edit that gives None removes it."""
    files = contents(wheel)
    name = next(name for name in files if name.endswith(suffix))
    edited = edit(files.pop(name))
    write_wheel(wheel, files if edited is None else files | {name: edited}, record)


def wheel_of(folder, part):
    (wheel,) = folder.glob(f"*{part}*.whl")
    return wheel
