"""Seeded inputs for a case, with its types' edge values, and the differences that NVIDIA's PTX manual allows."""

import re
import zlib

import numpy as np

from support.instructions.cases import bits_of

# Exponent and mantissa bits
FORMATS = {"f16": (5, 10), "bf16": (8, 7), "tf32": (8, 23), "f32": (8, 23), "f64": (11, 52)}
FORMATS |= {"e4m3": (4, 3), "e5m2": (5, 2)}
# The relative and the absolute error of an approximate instruction, on fp32 or wider
_ERRORS = {"lg2": (2**-21, 2**-21), "sin": (0, 2**-14), "cos": (0, 2**-14), "tanh": (2**-10, 0)}
_LARGEST_ANGLE = 100 * np.pi  # beyond it, the manual gives no bound


def inputs_for(case, count):
    """The bits of each source, for each thread."""
    random = np.random.default_rng(zlib.crc32(case.name.encode()))
    draw = _small_numbers if is_product(case) else _edges_and_others
    rows = []
    for number, kind in enumerate(case.sources):
        element = kind.removesuffix("x2")
        width = bits_of(element)
        parts = [draw(element, count, random) for _ in range(_used_bits(case, kind) // width)]
        row = sum(part << np.uint64(width * place) for place, part in enumerate(parts))
        if number and kind == case.sources[number - 1] and not is_product(case):  # equal, or nearly cancelling
            near = rows[-1] ^ random.choice(
                np.array([0, 0, 1, 1 << (width - 1), 1 | 1 << (width - 1)], np.uint64), count
            )
            row = np.where(random.random(count) < 0.15, near, row)
        rows.append(row)
    return np.array(rows, np.uint64).reshape(len(rows), count)


def is_product(case):
    return case.name.startswith(("mma", "wmma"))


def _used_bits(case, kind):
    return register_bits(case, kind) if is_product(case) else bits_of(kind)


def register_bits(case, kind):
    if is_product(case) or (kind == "u8" and not case.name.startswith("cvt")):
        return max(32, bits_of(kind))
    return 8 if kind == "e2m1x2" else max(16, bits_of(kind))


def _edges_and_others(kind, count, random):
    width = bits_of(kind)
    noise = random.integers(2**width, size=count, dtype=np.uint64)
    if kind == "pred":  # whole warps agree now and then
        return (random.random(count) < random.choice([0, 0.5, 1], count).repeat(32)[:count]).astype(np.uint64)
    if kind in ("e2m3", "e3m2"):
        return noise % np.uint64(64)
    if kind not in FORMATS:
        powers = [
            2**bit + step for bit in (0, 3, 4, 5, 6, 7, 8, 11, 15, 16, 23, 24, 31, 32, 53, 63) for step in (-1, 0, 1)
        ]
        edges = np.array([sign * each % 2**width for each in powers for sign in (1, -1)], np.uint64)
        shorter = noise >> random.integers(width, size=count, dtype=np.uint64)
        return np.choose(random.integers(3, size=count), [noise, random.choice(edges, count), shorter])
    exponent, mantissa = FORMATS[kind]
    bias = 2 ** (exponent - 1) - 1
    limits = (-149, -127, -126, -25, -24, -15, -14, -10, -9, -7, -2, -1, 0, 1, 2, 7, 8, 15, 16, 23, 31, 32, 63, 64, 127)
    exponents = [
        0,
        0,
        0,
        1,
        2 * bias,
        2 * bias + 1,
        2 * bias + 1,
        *(bias + each for each in limits if abs(each) < bias),
    ]
    # With its low bits cleared, a mantissa is exact in a narrower format, or is a tie there.
    cut = random.integers(mantissa + 1, size=count, dtype=np.uint64)
    fraction = (noise >> cut << cut) + random.choice([0, 0, 0, 1, -1], count).astype(np.uint64)
    fraction = np.where(random.random(count) < 0.3, random.choice([0, 0, 1, -1], count).astype(np.uint64), fraction)
    ordinary = random.integers(bias - 4, bias + 5, count)
    chosen = np.where(random.random(count) < 0.6, random.choice(exponents, count), ordinary).astype(np.uint64)
    sign = noise >> np.uint64(width - 1) << np.uint64(width - 1)
    built = sign | chosen << np.uint64(mantissa) | fraction % np.uint64(2**mantissa)
    return np.where(random.random(count) < 0.15, noise, built)


def _small_numbers(kind, count, random):
    """The manual leaves the rounding of a tensor core's sums open, so these make every sum exact."""
    if kind not in FORMATS:
        return _edges_and_others(kind, count, random)
    exponent, mantissa = FORMATS[kind]
    codes = [
        0,
        *(
            (2 ** (exponent - 1) - 1 + power) << mantissa | half << (mantissa - 1)
            for power in (0, 1)
            for half in (0, 1)
        ),
    ]
    signs = random.integers(2, size=count, dtype=np.uint64) << np.uint64(exponent + mantissa)
    return random.choice(np.array(codes, np.uint64), count) | signs


def numbers_of(bits, kind):
    """An element's value in each row of bits, as float64."""
    exponent, mantissa = FORMATS[kind]
    if kind == "f64":
        return bits.view(np.float64)
    bias = 2 ** (exponent - 1) - 1
    field = (bits >> np.uint64(mantissa)) % np.uint64(2**exponent)
    fraction = bits % np.uint64(2**mantissa) / 2**mantissa
    size = np.ldexp(fraction + (field > 0), np.maximum(field, 1).astype(int) - bias)
    if kind == "e4m3":
        size[size > 448] = np.nan
    else:
        size = np.where(field == 2**exponent - 1, np.where(fraction, np.nan, np.inf), size)
    return np.where(bits >> np.uint64(exponent + mantissa) & np.uint64(1), -size, size)


def _differences(case, inputs, ours, theirs):
    """For each result and thread, whether the two differ by more than the manual allows."""
    differs = ours != theirs
    for row, kind in enumerate(case.results):
        element = kind.removesuffix("x2")
        if element in FORMATS:
            shifts = map(np.uint64, range(0, _used_bits(case, kind), bits_of(element)))
            parts = [_floats_differ(case, element, ours[row] >> shift, theirs[row] >> shift) for shift in shifts]
            differs[row] = np.any(parts, axis=0)
    return differs & ~_is_unspecified(case, inputs)


def _floats_differ(case, kind, ours, theirs):
    """A NaN's payload is not specified."""
    ours = numbers_of(ours, kind)
    theirs = numbers_of(theirs, kind)
    with np.errstate(invalid="ignore", over="ignore"):
        is_same = (np.isnan(ours) & np.isnan(theirs)) | ((ours == theirs) & (np.signbit(ours) == np.signbit(theirs)))
        if is_product(case):  # the sign of a zero sum follows its order
            return ~is_same & (ours != theirs)
        if not re.search(r"approx|full", case.name):
            return ~is_same
        exponent, mantissa = FORMATS[kind]
        relative, absolute = _ERRORS.get(case.name.partition(".")[0], (2**-19 if kind == "f64" else 2**-21, 0))
        least = 2.0 ** (2 - 2 ** (exponent - 1) - (0 if "ftz" in case.name else mantissa - 1))
        return ~is_same & ~(abs(ours - theirs) <= max(relative, 2.0 ** (1 - mantissa)) * abs(theirs) + absolute + least)


def _is_unspecified(case, inputs):
    if re.fullmatch(r"(div|rem)\.[su]\d+", case.name):
        return inputs[1] == 0
    if case.name.startswith(("sin", "cos")):
        return abs(numbers_of(inputs[0], "f32")) > _LARGEST_ANGLE
    return np.zeros(inputs.shape[1], bool)


def disagreement(case, inputs, ours, theirs, where=True):
    """Its description, or None."""
    if not (differs := _differences(case, inputs, ours, theirs) & where).any():
        return None
    thread = np.flatnonzero(differs.any(0))[0]
    sources, got, expected = (" ".join(f"{each:#x}" for each in rows[:, thread]) for rows in (inputs, ours, theirs))
    return f"{case.name} differs in {differs.any(0).sum()} threads. Of {sources}, it gives {got}, not {expected}"
