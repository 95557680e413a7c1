"""Sizes in bytes, as people write them."""

import argparse
import re

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_size(text: str) -> int:
    """For argparse. 100MB is 100 * 1000**2 bytes, and 100MiB is 100 * 1024**2."""
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.strip().lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size. Write it as 100MB or 1.5GiB")
    number, unit, binary = found.groups("")
    return round(float(number) * (1024.0 if binary else 1000.0) ** _UNITS[unit])


def show_size(size: int) -> str:
    for unit, factor in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= factor:
            return f"{size / factor:.1f} {unit}"
    return f"{size} bytes"
