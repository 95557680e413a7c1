import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strata_matrix import ARCHS, MatrixError, parse_archs


def names(text, native=None):
    return " ".join(map(str, parse_archs(text, native)))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *(
            (text, "sm75")
            for text in ("sm75", "sm_75", "SM_75", "7.5", "75", "compute_75", "turing", " 7.5\n", "'7.5'")
        ),
        ("7.5;8.6", "sm75 sm86"),
        ("7.5 8.0 9.0+PTX", "sm75 sm80 sm90"),
        ("8.6, 7.5, 8.6", "sm75 sm86"),
        ("8.0;9.0a;10.0a", "sm80 sm90 sm100"),
        ("12.0f", "sm120"),
        ("61-real;80-virtual;90a-real", "sm61 sm80 sm90"),
        ("Pascal", "sm60 sm61"),
        ("Ampere+PTX;", "sm80 sm86 sm87"),
        ("8.6\uff1b8.9\uff0c\uff19.\uff10", "sm86 sm89 sm90"),
        ("all", "sm60 sm61 sm70 sm75 sm80 sm86 sm87 sm89 sm90 sm100 sm103 sm110 sm120 sm121"),
    ],
)
def test_spellings(text, expected):
    assert names(text) == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("sm57", "Unknown arch sm57. Did you mean sm75"),
        ("5.2;7.5", "5.2 is older than sm60"),
        ("7,5", "Unknown arch 7. Did you mean 7.5"),
        ("8", "Did you mean 8.0"),
        ("turring", "Did you mean turing"),
        ("sm140", "The nearest is sm121"),
        ("", "No arch given"),
        (" ; ", "No arch given"),
        ("native", "no GPU here"),
    ],
)
def test_refusals(text, words):
    with pytest.raises(MatrixError, match=words):
        parse_archs(text, list)


def test_native():
    assert names("native", lambda: [120, 86, 86]) == "sm86 sm120"


@settings(derandomize=True, database=None, max_examples=300)
@given(st.text("smcopute_-.;, +afPTX0123456789\u0667\u00b2", max_size=14))
def test_any_text_gives_archs_or_our_error(text):
    with contextlib.suppress(MatrixError):
        archs = parse_archs(text)
        assert archs and set(archs) <= set(ARCHS)
        assert parse_archs(names(text)) == archs
