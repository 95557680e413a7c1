from __future__ import annotations

import copy
import inspect
import pickle
import typing

import pytest

from strata_matrix import tuples


class Ours(tuples.NamedTuple):
    name: str
    size: int = 3


class Real(typing.NamedTuple):
    name: str
    size: int = 3


def outcome(use, kind):
    try:
        return repr(use(kind)).replace(kind.__name__, "Kind")
    except (TypeError, AttributeError, ValueError):
        return "refused"


@pytest.mark.parametrize(
    "use",
    [
        lambda kind: (kind("a"), kind("a", 4), kind(size=5, name="b"), kind._make(iter("ab"))),
        lambda kind: (kind._fields, kind._field_defaults, kind.__match_args__),
        lambda kind: (kind("a")._replace(size=9), kind("a")._asdict(), kind("a").size),
        lambda kind: (kind("a") == ("a", 3), hash(kind("a")), kind("a") < kind("a", 4)),
        lambda kind: (pickle.loads(pickle.dumps(kind("a"))), copy.deepcopy(kind("a"))),
        lambda kind: type("Kind", (kind,), {})("a").size,
        lambda kind: [(each.name, each.kind, each.default) for each in inspect.signature(kind).parameters.values()],
        lambda kind: kind(),
        lambda kind: kind("a", 1, 2),
        lambda kind: kind("a", name="b"),
        lambda kind: kind("a")._replace(other=1),
        lambda kind: setattr(kind("a"), "size", 1),
        lambda kind: setattr(kind("a"), "other", 1),
    ],
)
def test_it_behaves_as_the_standard_librarys_does(use):
    assert outcome(use, Ours) == outcome(use, Real)
