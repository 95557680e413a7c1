"""Real cards' figures, for answering as a card that is not in the machine. A launch never reads them."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from strata_matrix.cells import MatrixError, arch_for


class Card(NamedTuple):
    """A product, under the name that the driver gives it."""

    name: str
    number: int  # of its arch
    sm_count: int
    memory_mib: int
    l2_kib: int
    bus_bits: int
    memory_mhz: int
    clock_mhz: int
    threads_per_sm: int
    shared_kib_per_sm: int


_DATA = json.loads(Path(__file__).with_name("cards.json").read_bytes())
CARDS = tuple(Card(**row, **_DATA["multiprocessors"][str(row["number"])]) for row in _DATA["cards"])
_BRANDS = {"nvidia", "geforce", "tesla", "rtx", "gtx"}


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", re.sub(r"(?<=[rg]tx)|(?<=\d)(?=ti\b)", " ", name.lower()))) - _BRANDS


def parse_card(text: str) -> Card:
    """The card with this name, or the only one whose name has these words, as in "H200" or "rtx 2080 ti"."""
    words = _words(text)
    having = [card for card in CARDS if words and words <= _words(card.name)]
    found = [card for card in having if words == _words(card.name)] or having
    if len(found) == 1:
        return found[0]
    names = ", ".join(card.name for card in found or CARDS)
    if found:
        raise MatrixError(f"{text!r} could be any of these cards: {names}. Name one of them.")
    raise MatrixError(f"The matrix has no card {text!r}. Give its arch and SM count, or name one of these: {names}.")


def card_like(name: str, number: int, sm_count: int) -> Card:
    """Where the matrix lacks the name, the other figures are those of a typical card of that arch."""
    arch = arch_for(number)
    typical = next(card for card in CARDS if card.name == arch.card) if arch else CARDS[-1]
    known = next((card for card in CARDS if (card.name, card.number) == (name, number)), typical)
    return known._replace(name=name, number=number, sm_count=sm_count)
