import argparse
import json
import os
import time

import pytest

from release.building import wheels_in
from strata_build.store import Entry, Store, key_of
from strata_kernels.format.sizes import parse_size


def age(path, days):
    os.utime(path, (time.time() - days * 86400,) * 2)


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Five entries of about a kilobyte. Entry n was last used n and a half days ago."""
    monkeypatch.setenv("STRATA_BUILD_STORE", str(tmp_path))
    store = Store(tmp_path)
    for days in range(5):
        store.put(key_of(days), Entry({}, bytes(1000)))
        age(store.path(key_of(days)), days + 0.5)
    return store


def kept(store):
    return [days for days in range(5) if store.path(key_of(days)).exists()]


@pytest.mark.parametrize(
    ("options", "left"),
    [
        (["--max-size", "2.5kB"], [0, 1]),
        (["--max-size", "0"], []),
        (["--unused-days", "3"], [0, 1, 2]),
        (["--unused-days", "1", "--max-size", "1GB"], [0]),
    ],
)
def test_the_least_recently_used_go(store, command, options, left):
    planned = json.loads(command("prune", *options, "--dry-run", "--json").out)
    assert planned["kept"] == len(left)
    assert len(kept(store)) == 5
    assert f"removed {5 - len(left)} entries" in command("prune", *options).out
    assert kept(store) == left


def test_only_the_stores_own_files_go(store, command):
    folder = store.path(key_of(0)).parent
    notes, abandoned, being_written = folder / "notes.txt", *(folder / f".{c * 32}.partial" for c in "ab")
    for path, days in ((notes, 9), (abandoned, 1), (being_written, 0)):
        path.write_text("x")
        age(path, days)
    command("prune", "--max-size", "0")
    assert set(folder.iterdir()) == {notes, being_written}


def test_nothing_goes_unless_a_limit_is_given(store, command):
    assert command("prune").code == 2
    assert len(kept(store)) == 5


def test_what_the_last_build_used_survives(warm, expected, command, monkeypatch):
    monkeypatch.setenv("STRATA_BUILD_STORE", str(warm.store))
    for path in warm.entries():
        age(path, 10)
    warm.build()
    assert (
        json.loads(command("prune", "--unused-days", "1", "--json").out)["removed"] == 27
    )  # sm60's, and the main wheel that names it
    assert warm.build().compiled == 0
    assert wheels_in(warm.out) == expected


def test_sizes():
    assert [parse_size(text) for text in ("12", "100MB", "1.5 GiB", "2g")] == [12, 10**8, 3 << 29, 2 * 10**9]
    for text in ("", "-1", "1,5GB", "MB"):
        with pytest.raises(argparse.ArgumentTypeError, match="100MB"):
            parse_size(text)
