"""Keeps what was read from a long function's source, since parsing it would be half of a second start."""

import functools
import hashlib
import json
import sys

from strata_kernels.interop.triton.syntax import Syntax, read_syntax
from strata_kernels.live.installation import own_fingerprint
from strata_kernels.runtime.local_cache import user_cache

_SHORT = 1000  # characters. Such a function is parsed as quickly as a file is read
_PART = "syntax.json"


@functools.lru_cache(maxsize=512)
def kept_syntax(source: str) -> Syntax:
    if len(source) < _SHORT:
        return read_syntax(source)
    key = f"syntax-{hashlib.sha256(ascii([own_fingerprint(), sys.version, source]).encode()).hexdigest()[:32]}"
    if entry := user_cache().get(key):
        return Syntax.from_json(json.loads(entry.read(_PART)))
    syntax = read_syntax(source)
    user_cache().put(key, {_PART: json.dumps(syntax.as_json()).encode()})
    return syntax
