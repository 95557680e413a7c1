"""A kernel that Inductor generated or copied, as a launch of ours. Its types are stated, and not inferred."""

import ast
import copy
import sys
from pathlib import Path
from typing import Any, NamedTuple

from strata_kernels.format.entries import OPTIONS, same
from strata_kernels.format.recording import Launch, RecordedConfig
from strata_kernels.format.signature import (
    BY_PATH,
    ELEMENTS,
    FLOATS,
    INTEGERS,
    ArgType,
    Constants,
    NotAValueError,
    Signature,
    Spec,
    encode_constant,
    spec_of,
)
from strata_kernels.interop.inductor.hooks import torch_release
from strata_kernels.interop.triton.front_end import TYPED_BY_CALLER
from strata_kernels.interop.triton.settings import current_settings, goes_without_saying, split_settings
from strata_kernels.interop.triton.specialising import DIVISIBLE
from strata_kernels.interop.triton.values import stand_in


class Specialised(NamedTuple):
    """What Inductor would hand to `triton.compile` for one config."""

    config: Any
    signature: Signature
    constants: Constants
    options: Constants

    @property
    def bound(self) -> dict[str, Any]:
        return {name: stand_in(spec) for name, spec in self.signature.items()} | self.constants | self.options


def specialise(autotuner: Any) -> list[Specialised]:
    """Raises NotAValueError for a kernel that a wheel cannot hold."""
    setattr(autotuner.fn, TYPED_BY_CALLER, True)
    return [_specialise(autotuner, config) for config in autotuner.configs]


def compile_arguments(autotuner: Any, config: Any) -> tuple[Any, dict[str, Any]]:
    """The source and the options that Inductor will hand to `triton.compile`."""
    setattr(autotuner.fn, TYPED_BY_CALLER, True)
    meta = autotuner._create_compile_meta(config)
    source = sys.modules["triton.compiler"].ASTSource(
        autotuner.fn, meta["signature"], meta["constants"], meta["configs"][0]
    )
    return source, autotuner._create_compile_options(config, meta)


def _specialise(autotuner: Any, config: Any) -> Specialised:
    meta = autotuner._create_compile_meta(config)
    known = meta["constants"]
    hints = meta["configs"][0]
    options = {
        name: value
        for name, value in autotuner._create_compile_options(config, meta).items()
        if value or name in OPTIONS
    }
    signature: Signature = {}
    constants = {}
    for index, param in enumerate(autotuner.fn.params):
        name = param.name
        if name in known and param.is_constexpr:
            constants[name] = known[name]
        elif name in known:
            signature[name] = _folded(known[name])
        else:
            signature[name] = _spec(name, meta["signature"].get(name), hints.get((index,)))
    return Specialised(config, signature, constants, options)


def _folded(value: Any) -> Spec:
    return spec_of(value) if value is None or same(value, 1) else {"const": encode_constant(value)}


def _spec(name: str, kind: Any, hints: Any) -> ArgType:
    kind = {"i1": "u1", "*i1": "*u1"}.get(kind, kind) if isinstance(kind, str) else str(kind)
    if kind.startswith("tensordesc<") and kind.endswith("]>"):
        return ArgType(kind.replace(" ", ""))
    is_known = kind in INTEGERS | FLOATS or kind in {f"*{element}" for element in ELEMENTS.values()}
    if not is_known or (hints and hints != DIVISIBLE):
        described = f"{kind} with {hints}" if hints else kind
        raise NotAValueError(f"{name} is a {described}, which a wheel has no type for")
    return ArgType.of(kind, "16" if hints else "")


def describe_kernel(autotuner: Any) -> Launch:
    kernel = autotuner.fn
    listed = specialise(autotuner)
    tuned = {name for each in listed for name in (*each.config.kwargs, *OPTIONS)}
    configs = []
    current = current_settings()
    for each in listed:
        resolved, settings = split_settings(kernel, each.options, current)
        values = {name: encode_constant(value) for name, value in each.constants.items() if name in tuned}
        options = (each.options | resolved._asdict()).items()
        configs.append(
            RecordedConfig(values | {name: value for name, value in options if not goes_without_saying(name, value)})
        )
    function = f"{BY_PATH}:{kernel.__name__}"
    recipe = {"source": _source_of(kernel), "attribute": kernel.__name__, "torch": torch_release()}
    constants = {name: encode_constant(value) for name, value in listed[0].constants.items() if name not in tuned}
    return Launch(function, listed[0].signature, constants, tuple(configs), settings, made={function: recipe})


def _source_of(kernel: Any) -> str:
    """Its module, without the decorator that holds the device's properties and the configs."""
    text = Path(kernel.fn.__code__.co_filename).read_text(encoding="utf-8")
    lines = text.split("\n")
    (node,) = (each for each in ast.parse(text).body if getattr(each, "name", None) == kernel.__name__)
    first, last = node.decorator_list[0], node.decorator_list[-1]  # type: ignore[attr-defined]
    return "\n".join(lines[: first.lineno - 1] + lines[last.lineno - 1 :])


def launch_through(autotuner: Any, config: Any, handle: Any) -> Any:
    """One of the autotuner's launchers, for a handle that stands in for Triton's compiled kernel."""
    config = copy.copy(config)
    config.found_by_coordesc = config.found_by_combo_autotune = True  # so no search starts from it
    result = sys.modules["torch._inductor.runtime.triton_heuristics"].TritonCompileResult
    return result(handle, config, autotuner._create_compile_meta(config), autotuner.inductor_meta).make_launcher()
