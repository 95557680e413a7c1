"""Writes values and tables of a project's settings."""

import json
import re
from typing import Any

from strata_kernels.format.signature import Json

_LONGEST_LIST = 100  # characters on one line


def toml_table(name: str, table: Json) -> str:
    """Empty values are left out."""
    lines = [f"{key} = {_wrapped(value)}" for key, value in table.items() if value]
    return "\n".join([f"[{name}]", *lines, ""])


def toml_key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else toml_value(name)


def toml_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{toml_key(key)} = {toml_value(each)}" for key, each in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(toml_value, value))}]"
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def _wrapped(value: Any) -> str:
    line = toml_value(value)
    if isinstance(value, list) and len(line) > _LONGEST_LIST:
        return "[\n" + "".join(f"  {toml_value(each)},\n" for each in value) + "]"
    return line
