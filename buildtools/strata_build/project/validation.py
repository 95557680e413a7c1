"""Checks a parsed file against its JSON Schema, in words that name the key and the likely fix."""

import functools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jsonschema

from strata_build.errors import InputError
from strata_build.project.text import suggestion
from strata_kernels.errors import update_command

_TYPE_NAMES = {"object": "a table", "array": "a list", "string": "text in quotes", "integer": "a whole number"}
_MOST_PROBLEMS = 20


@functools.cache
def _validator(schema: Path) -> jsonschema.Draft202012Validator:
    return jsonschema.Draft202012Validator(json.loads(schema.read_bytes()))


def validate(document: Any, schema: Path, where: object, prefix: str = "") -> None:
    """`prefix` is what the file puts before each key."""
    found = document.get("format") if isinstance(document, dict) else None
    formats = _validator(schema).schema["properties"]["format"]  # type: ignore[index]
    if type(found) is int and found > max(formats.get("enum") or [formats["const"]]):
        raise InputError(
            f"{where}: format {found} is newer than this strata-kernels reads.",
            command=update_command(),
        )
    errors = _validator(schema).iter_errors(document)
    problems = list(dict.fromkeys(f"{where}: {problem}" for error in errors for problem in _explain(error, prefix)))
    if problems:
        raise InputError("\n".join(problems[:_MOST_PROBLEMS]))


def _key(path: Iterable[str | int]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")


def _explain(error: jsonschema.ValidationError, prefix: str) -> Iterator[str]:
    schema: Any = error.schema
    value: Any = error.instance
    wanted: Any = error.validator_value
    path = [*filter(None, prefix.split(".")), *error.absolute_path]
    known = schema.get("properties", {})
    if error.validator == "additionalProperties":
        for name in value:
            if name not in known:
                yield f"{_key([*path, name])}: unknown key. {suggestion(name, known)}"
    elif error.validator == "required":
        for name in wanted:
            if name not in value:
                yield f"{_key([*path, name])}: missing. Add it. {known[name].get('description', '')}".rstrip()
    else:
        shown = json.dumps(value, default=str, ensure_ascii=False)[:80]
        if error.validator == "type":
            kinds = [wanted] if isinstance(wanted, str) else wanted
            problem = f"must be {' or '.join(_TYPE_NAMES.get(kind, f'a {kind}') for kind in kinds)}, not {shown}"
        elif error.validator == "enum":
            problem = f"must be one of {', '.join(map(json.dumps, wanted))}, not {shown}"
        elif error.validator == "pattern":
            problem = f"{shown} is not valid"
        else:
            problem = error.message[:200]
        yield f"{_key(path) or 'the file'}: {problem}. {schema.get('description', '')}".rstrip()
