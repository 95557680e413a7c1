"""Finds the line of a kernel's Python from which an operation of its IR comes."""

import math
import os
import re
import sys

from strata_kernels.interop.triton.front_end import Source

_ALIAS = re.compile(r"^(#loc\d*) = loc\((.*)\)$", re.MULTILINE)
_FILE_AND_LINE = re.compile(r'"([^"]+)":(\d+):\d+')
_SHAPE = re.compile(r"tensor<((?:\d+x)+)")


def locate(source: Source, pattern: str) -> str:
    """`file:line` of the largest operation that the pattern matches in the user's code, or else of the kernel."""
    text = source.print(str)
    aliases = dict(_ALIAS.findall(text))
    tritons_own = os.path.dirname(str(sys.modules["triton"].__file__)) + os.sep
    lines = text.splitlines()
    matching = [index for index, line in enumerate(lines) if pattern and re.search(pattern, line)]
    for index in sorted(matching, key=lambda index: -_size(lines[index])):
        # An operation with regions has its location after them.
        indent = len(lines[index]) - len(lines[index].lstrip())
        ending = (line for line in lines[index:] if not line[indent:].startswith(" ") and not line.endswith("{"))
        location = next(ending, "").rpartition(" loc(")[2]
        while alias := re.search(r"#loc\d*", location):
            location = aliases.get(alias[0], "")
        if (found := _FILE_AND_LINE.search(location)) and not found[1].startswith(tritons_own):
            return f"{found[1]}:{found[2]}"
    code = source.tritons.fn.fn.__code__
    return f"{code.co_filename}:{code.co_firstlineno}"


def _size(line: str) -> int:
    return sum(math.prod(map(int, shape.split("x")[:-1])) for shape in _SHAPE.findall(line))
