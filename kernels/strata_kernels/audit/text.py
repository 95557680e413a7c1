"""Wording shared by the reports."""


def printable(text: str) -> str:
    """Escapes what a terminal would act on. Every name that comes from a file goes through this."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count} {noun if count == 1 else plural or f'{noun}s'}"
