"""Random edits of real files, the same on every run."""

from hypothesis import settings
from hypothesis import strategies as st

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
EXTREMES = [b"\0" * 8, b"\xff" * 8, b"\xff\xff\xff\x7f", b"\0\0\0\x80", b"\x01\0\0\0", b"\n"]


def edits(span=1 << 20):
    # Headers lie at both ends of a file, so a negative position counts from the end.
    positions = st.integers(0, 128) | st.integers(-2600, -1) | st.integers(0, span)
    patches = st.sampled_from(EXTREMES) | st.binary(min_size=1, max_size=8)
    return st.lists(st.tuples(positions, patches), min_size=1, max_size=6)


def edited(original, changes):
    data = bytearray(original)
    for position, patch in changes:
        start = position % len(data)
        data[start : start + len(patch)] = patch
    return bytes(data)
