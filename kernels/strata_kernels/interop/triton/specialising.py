"""The types and hints that Triton compiles for, from a launch's values or from what a caller of `compile` states."""

from typing import Any

from strata_kernels.format.signature import FLOATS, INTEGERS, ArgType, NotAValueError, Spec, spec_of, without_hints

DIVISIBLE = [["tt.divisibility", 16]]


def spec_for(param: Any, value: Any) -> Spec:
    """As Triton specialises: by the value, within what the annotation and the decorator allow."""
    spec = spec_of(value)
    is_aligned = isinstance(spec, ArgType) and spec.hint == "16"
    if param.do_not_specialize or (is_aligned and getattr(param, "do_not_specialize_on_alignment", False)):
        spec = without_hints(spec)
        is_aligned = False
    annotated = ArgType(getattr(param, "annotation_type", "") or "")
    if not annotated or annotated.is_pointer or not isinstance(value, int | float):
        return spec
    # An annotated integer is never folded to 1.
    is_integer = annotated[0] in "iu" and annotated != "u1"
    return ArgType.of(annotated.base, "16" if is_integer and is_aligned else "")


def stated_spec(kind: Any, path: tuple[int, ...], source: Any) -> Spec:
    """For one of the types in an ASTSource's signature. Raises NotAValueError if the launcher cannot pass it."""
    if kind == "constexpr" or path in source.constants:
        return {"const": None}
    if isinstance(kind, tuple):
        return [stated_spec(item, (*path, index), source) for index, item in enumerate(kind)]
    text = str({"i1": "u1", "*i1": "*u1"}.get(kind, kind))
    if text.startswith("tensordesc<"):
        return ArgType(f"{text.partition(']')[0].replace(' ', '')}]>")  # Gluon's goes on with a layout
    if not (text.startswith("*") or text in INTEGERS | FLOATS):
        raise NotAValueError(f"a {text}")
    is_divisible = DIVISIBLE[0] in map(list, source.attrs.get(path) or ())
    return ArgType.of(text, "16" if is_divisible else "")
