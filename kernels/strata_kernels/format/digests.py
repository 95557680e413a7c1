"""The hash by which a wheel or the store names a file."""

import hashlib


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def digest_of_file(path: str) -> str:
    with open(path, "rb") as file:
        return digest(file.read())
