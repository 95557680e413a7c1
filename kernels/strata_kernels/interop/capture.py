"""Describes a launch of a Triton kernel as a line of a recording."""

import contextlib
import json
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from strata_kernels.format.entries import OPTIONS, same
from strata_kernels.format.signature import (
    NotAValueError,
    Spec,
    canonical,
    encode_constant,
    function_reference,
    leaves,
    spec_of,
    triton_kind,
    without_hints,
)
from strata_kernels.interop.launches import diverted
from strata_kernels.interop.source import unwrap

FORMAT = 1
SIGNATURE = "$signature"  # in a config: the arguments whose types that config changes

_T = TypeVar("_T")


def bind(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    defaults = {param.name: param.default for param in kernel.params if param.has_default}
    given = {name: value for name, value in kwargs.items() if name not in ("grid", "warmup")}
    return defaults | dict(zip(kernel.arg_names, args, strict=False)) | given


def passed_functions(bound: dict[str, Any]) -> list[Any]:
    values = [leaf.value if triton_kind(leaf) == "constexpr" else leaf for leaf in leaves(list(bound.values()))]
    return [leaf for leaf in leaves(values) if triton_kind(leaf) in ("JITFunction", "ConstexprFunction")]


def pruned_configs(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    return list(tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs)


def run_config(tuner: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What an autotuner does once it has chosen."""
    settings = config.all_kwargs()
    if config.pre_hook:
        config.pre_hook(dict(zip(tuner.arg_names, args, strict=False)) | kwargs | settings)
    return tuner.fn.run(*args, **kwargs, **settings)


def look_at_config(
    tuner: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any], look: Callable[[Any, dict[str, Any]], _T]
) -> _T:
    """Takes a config through its pre_hook and any inner heuristics, and shows `look` the launch that results."""
    seen: list[_T] = []
    with diverted(lambda kernel, *args, **kwargs: seen.append(look(kernel, bind(kernel, args, kwargs)))):
        run_config(tuner, config, args, kwargs)
    return seen[0]


def tuning_key(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    given = dict(zip(tuner.arg_names, args, strict=False)) | kwargs
    key = {}
    for name in tuner.keys if len(tuner.configs) > 1 else ():
        with contextlib.suppress(NotAValueError, KeyError):  # a tensor's dtype is in the signature already
            key[name] = encode_constant(given[name])
    return key


def describe_launch(kernel: Any, bound: dict[str, Any]) -> dict[str, Any]:
    """Raises NotAValueError, with the cause, for a launch that a build could not repeat."""
    for function in (kernel, *passed_functions(bound)):
        _check_importable(function)
    if getattr(kernel, "is_gluon", bool)():
        raise NotAValueError("it is a Gluon kernel")
    signature, constants, options = {}, {}, {}
    params = {param.name: param for param in kernel.params}
    for name in [*params, *sorted(bound.keys() - params.keys())]:
        try:
            if name not in bound:
                raise NotAValueError("missing")
            if name not in params:
                if bound[name] is not None and not same(bound[name], OPTIONS.get(name)):
                    options[name] = encode_constant(bound[name])
            elif params[name].is_constexpr:
                constants[name] = encode_constant(bound[name])
            else:
                signature[name] = _spec_for(params[name], bound[name])
        except NotAValueError as error:
            raise NotAValueError(f"{name} is {error}") from None
    function = function_reference(kernel)
    return {"function": function, "constants": constants, "key": {}, "signature": signature, "configs": [options]}


def describe_autotuned(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    configs = pruned_configs(tuner, args, kwargs)
    rows = [look_at_config(tuner, config, args, kwargs, describe_launch) for config in configs]
    first = rows[0]
    tuned = {name for config in configs for name in config.all_kwargs()}
    tuned |= {
        name for row in rows for name, value in row["constants"].items() if not same(value, first["constants"][name])
    }
    listed = []
    for row in rows:
        changed = {name: spec for name, spec in row["signature"].items() if spec != first["signature"][name]}
        config = {name: value for name, value in row["constants"].items() if name in tuned} | row["configs"][0]
        listed.append(config | {SIGNATURE: changed} if changed else config)
    constants = {name: value for name, value in first["constants"].items() if name not in tuned}
    distinct = list({canonical(config): config for config in listed}.values())
    return first | {"constants": constants, "key": tuning_key(tuner, args, kwargs), "configs": distinct}


def append_launch(path: str, launch: dict[str, Any], arch: str) -> None:
    """One write in append mode, so that processes can share the file. The blank line ends a last line left open."""
    with open(path, "ab", buffering=0) as file:
        file.write(f"\n{json.dumps({'format': FORMAT, 'archs': [arch], **launch})}\n".encode())


def _spec_for(param: Any, value: Any) -> Spec:
    """As Triton specialises: by the value, within what the annotation and the decorator allow."""
    spec, annotated = spec_of(value), getattr(param, "annotation_type", "")
    if param.do_not_specialize:
        spec = without_hints(spec)
    elif getattr(param, "do_not_specialize_on_alignment", False) and isinstance(spec, str):
        spec = spec.removesuffix(":16")
    if not annotated or annotated[0] == "*" or not isinstance(value, int | float):
        return spec
    # An annotated integer is never folded to 1.
    is_integer = annotated[0] in "iu" and annotated != "u1"
    return str(annotated + ":16" * (is_integer and str(spec).endswith(":16")))


def _check_importable(function: Any) -> None:
    found = sys.modules.get(function.__module__)
    for part in function.fn.__qualname__.split("."):
        found = getattr(found, part, None)
    if unwrap(found) is not function or function_reference(function).startswith(":"):
        raise NotAValueError(
            f"a build could not import {function_reference(function)}. Define it at the top level of a module"
        )
