"""What MPFR gives for the instructions that IEEE 754 defines. It shares nothing with the simulator or the CPU's FPU."""

import math
import re

import gmpy2
import numpy as np

from support.instructions.values import FORMATS, numbers_of

_FORM = re.compile(r"(add|sub|mul|fma|div|rcp|sqrt|cvt)\.(r[nzmp])(\.ftz)?(\.sat|\.relu)?\.(b?f\d+)(?:\.(\w+))?")
_MODES = {"rn": gmpy2.RoundToNearest, "rz": gmpy2.RoundToZero, "rm": gmpy2.RoundDown, "rp": gmpy2.RoundUp}
_LIMITS = {".sat": lambda x: min(x, 1.0) if x > 0 else 0.0, ".relu": lambda x: 0.0 if x <= 0 else x, None: float}


def is_defined(case):
    return bool(_FORM.fullmatch(case.name)) and not any("x2" in kind for kind in (*case.results, *case.sources))


def exact_values(case, inputs):
    name, mode, flushes, limit, result, source = _FORM.fullmatch(case.name).groups()
    exponent, mantissa = FORMATS[result]
    largest = 2 ** (exponent - 1)
    limits = {"precision": mantissa + 1, "emax": largest, "emin": 3 - largest - mantissa, "subnormalize": True}
    if flushes and result != "f64":
        # As on an H200, a result is tiny if it is so with all of its digits: IEEE 754's "tininess after rounding".
        limits |= {"emin": -4 * largest, "subnormalize": False}
    context = gmpy2.context(round=_MODES[mode], **limits)
    operation = {"rcp": lambda x: context.div(1, x), "cvt": lambda x: context.mul(x, 1)}.get(name)

    def flushed(value, kind):
        is_lost = flushes and kind != "f64" and abs(value) < 2.0 ** (2 - 2 ** (FORMATS[kind][0] - 1))
        return math.copysign(0, value) if is_lost else value

    columns = [[gmpy2.mpfr(each, 64) for each in _values(row, source or result, flushed)] for row in inputs]
    values = map(operation or getattr(context, name), *columns)
    return np.array([_LIMITS[limit](flushed(float(each), result)) for each in values])


def _values(bits, kind, flushed):
    if kind in FORMATS:
        return [flushed(each, kind) for each in numbers_of(bits, kind).tolist()]
    return bits.astype(f"{kind[0].replace('s', 'i')}{int(kind[1:]) // 8}").tolist()
