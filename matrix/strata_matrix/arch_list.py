"""One parser for arch lists, in our spelling, torch's and CMake's."""

from collections.abc import Callable, Iterable

from strata_matrix.cells import ARCHS, CELLS, Arch, MatrixError, arch_for

_ARCH = r"(?:sm|compute)?[_-]?(?:(\d{1,2})\.(\d)|(\d{1,3}))[af]?(?:-real|-virtual)?(?:\+ptx)?"


def parse_archs(text: str, native: Callable[[], Iterable[int]] | None = None) -> tuple[Arch, ...]:
    """The archs that `text` names, in ascending order. `native` lists the arch numbers of this machine's GPUs."""
    import re
    import unicodedata

    # NFKC turns the full-width separators of East Asian keyboards into plain ones.
    plain = unicodedata.normalize("NFKC", text).lower()
    words = [word for word in re.split(r"[\s,;、\"']+", plain) if word not in ("", "+ptx")]
    if not words:
        raise MatrixError("No arch given. Name one or more, such as sm75 or '7.5;8.6', or say all.")
    found: set[Arch] = set()
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if match := re.fullmatch(_ARCH, word, re.ASCII):
            found.add(_numbered(word, int("".join(filter(None, match.groups()))), following))
        else:
            found.update(_named(word.removesuffix("+ptx"), native))
    return tuple(sorted(found))


def _numbered(word: str, number: int, following: str) -> Arch:
    if arch := arch_for(number):
        return arch
    if len(following) == 1 and following.isdecimal() and arch_for(number * 10 + int(following)):
        raise MatrixError(f"Unknown arch {word}. Did you mean {word}.{following}? A comma separates archs.")
    if word.isdecimal() and arch_for(number * 10):
        raise MatrixError(f"Unknown arch {word}. Did you mean {word}.0?")
    if swapped := next((arch for arch in ARCHS if sorted(str(arch.number)) == sorted(str(number))), None):
        raise MatrixError(f"Unknown arch {word}. Did you mean {swapped}?")
    if 10 <= number < ARCHS[0].number:
        raise MatrixError(f"{word} is older than {ARCHS[0]}, the oldest arch supported. Take it out of the list.")
    nearest = min(ARCHS, key=lambda arch: abs(arch.number - number))
    raise MatrixError(f"Unknown arch {word}. The nearest is {nearest}; the known ones are {' '.join(map(str, ARCHS))}.")


def _named(word: str, native: Callable[[], Iterable[int]] | None) -> list[Arch]:
    import difflib

    built = {cell.arch for cell in CELLS}
    if word == "all":
        return list(built)
    if word == "native":
        numbers = list(native()) if native else []
        if not numbers:
            raise MatrixError("'native' means this machine's GPUs, and there is no GPU here. Name an arch: sm75.")
        return [_numbered(f"sm{number}", number, "") for number in numbers]
    if family := [arch for arch in built if arch.family.lower() == word]:
        return family
    names = ["all", "native", *(arch.family.lower() for arch in ARCHS), *map(str, ARCHS)]
    close = difflib.get_close_matches(word, names, n=1)
    hint = f"Did you mean {close[0]}?" if close else "Write an arch as sm75 or 7.5, a family as Turing, or all."
    raise MatrixError(f"Unknown arch {word!r}. {hint}")
