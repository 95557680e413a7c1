"""Imports a project's modules as they would be on one arch, describes its kernels, and then runs Triton's front end."""

import difflib
import importlib
import json
import os
import signal
import sys
import traceback
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from strata_kernels.format.privacy import REPEATABLE
from strata_kernels.format.signature import (
    Json,
    NotAValueError,
    encode_constant,
    parse_signature,
    reference_to,
    triton_kind,
)
from strata_kernels.interop.device_queries import answer_as
from strata_kernels.interop.fake_gpu.machine import fake_cuda
from strata_kernels.interop.import_hooks import when_imported
from strata_kernels.interop.inductor.hooks import keep_our_driver
from strata_kernels.interop.triton.following_recipes import RecipeError, following
from strata_kernels.interop.triton.front_end import bind_source, import_what_it_needs
from strata_kernels.interop.triton.identity import identify
from strata_kernels.interop.triton.launches import Interceptor, unwrap
from strata_kernels.interop.triton.old_releases import import_despite_missing_names
from strata_kernels.interop.triton.places import locate
from strata_kernels.interop.triton.settings import (
    DOT_PRECISION,
    apply_settings,
    current_settings,
    default_options,
    relevant_settings,
    split_settings,
)
from strata_kernels.interop.triton.unread import unread_constexprs
from strata_kernels.interop.triton.values import decode_constant, made_by_recipe, resolve
from strata_kernels.processes.forking import Channel
from strata_kernels.runtime.driver import Device
from strata_matrix import arch_for

_OLDEST_PIN = "3.2"


class NotFoundError(Exception):
    pass


def find(reference: str, pin: str | None) -> Any:
    if reference in made_by_recipe:
        return made_by_recipe[reference]
    module_name, _, name = reference.partition(":")
    try:
        found = (import_despite_missing_names if pin == _OLDEST_PIN else importlib.import_module)(module_name)
    except (Exception, SystemExit) as error:
        raise NotFoundError(_why_not_imported(module_name, error)) from None
    for part in name.split("."):
        if not hasattr(found, part):
            kernels = [key for key, value in vars(found).items() if triton_kind(unwrap(value)) == "JITFunction"]
            close = difflib.get_close_matches(part, kernels, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"Its kernels are: {', '.join(kernels[:20]) or 'none'}."
            raise NotFoundError(f"{module_name} has no function {name}. {hint}")
        found = getattr(found, part)
    return unwrap(found)


def _why_not_imported(module_name: str, error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
        close = difflib.get_close_matches(module_name, [path.stem for path in Path(sys.path[0]).glob("*.py")], n=1)
        hint = f"Did you mean {close[0]}?" if close else "Install it, or add its folder to cache.import-paths."
        return f"there is no module {module_name} in the project's folder or the environment. {hint}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "importlib" not in frame.filename]
    place = "" if isinstance(error, SyntaxError) else f" at {frames[-1].filename}:{frames[-1].lineno}"
    hint = " Install it, and triton, beside strata-build." if isinstance(error, ModuleNotFoundError) else ""
    return f"importing {module_name} raised {type(error).__name__}{place}: {str(error)[:400]}.{hint}"


def _find_all(references: list[str], made: str, pin: str | None) -> list[Any] | str:
    """A kernel and the functions and classes that are passed to it, or why one of them is wrong."""
    try:
        with following(json.loads(made)):
            kernel, *passed = (find(reference, pin) for reference in references)
    except (NotFoundError, RecipeError) as error:
        return str(error)
    except (Exception, SystemExit) as error:
        return _why_not_imported(references[0].partition(":")[0], error)
    if triton_kind(kernel) != "JITFunction":
        return f"{references[0]} is not a Triton kernel. Decorate it with @triton.jit."
    for name, found in zip(references[1:], passed, strict=True):
        if not (triton_kind(found) or isinstance(found, type)):
            return f"{name} is not a Triton function. Decorate it with @triton.jit."
        if reference_to(found) != name:
            return f"name {name} where it is defined: {reference_to(found)}."
    return [kernel, *passed]


def describe(kernel: Any, *passed: Any) -> dict[str, Any]:
    identity = identify(kernel, passed)
    defaults = {}
    for param in kernel.params:
        try:
            if param.has_default:
                defaults[param.name] = encode_constant(param.default)
        except NotAValueError:
            continue  # callers must give it
    return {
        "identity": identity.hash,
        "unproved": identity.unproved,
        "has_dot": identity.has_dot,
        "settings": current_settings(),
        "default_options": default_options(),
        "reference": reference_to(kernel),
        "parameters": kernel.arg_names,
        "constexprs": [param.name for param in kernel.params if param.is_constexpr],
        "annotated": [param.name for param in kernel.params if getattr(param, "annotation_type", "")],
        "defaults": defaults,
        "unread": unread_constexprs(kernel, identity),
    }


def make_ir(job: Json) -> dict[str, Any]:
    with following(json.loads(job["made"])):
        return _make_ir(unwrap(resolve(job["function"])), job)


def _make_ir(kernel: Any, job: Json) -> dict[str, Any]:
    options, settings = split_settings(kernel, job["options"], job["settings"])
    if unrepeatable := sorted(settings.keys() - REPEATABLE):
        raise ValueError(f"the setting {unrepeatable[0]} cannot be repeated in a build. Unset it, and record again")
    apply_settings(settings)
    constants = {name: decode_constant(value) for name, value in job["constants"].items()}
    source = bind_source(kernel, parse_signature(job["signature"]), constants, options)
    if "locate" in job:
        return {"place": locate(source, job["locate"])}
    found = source.make_ir()
    return asdict(replace(found, settings=relevant_settings(settings, has_dot=job["has_dot"])))


def _forget_settings_of(shell: dict[str, str]) -> None:
    """A variable in the builder's shell is no wish of the project's, except for the precision of products."""
    own = {name for name in current_settings() if shell.get(name) != os.environ.get(name)} | {DOT_PRECISION}
    apply_settings({name: value for name, value in current_settings().items() if name in own})


def main() -> None:
    channel = Channel()
    request = channel.receive()
    arch = arch_for(request["arch"])
    assert arch
    signal.alarm(request["time_limit"])
    sys.path[:0] = request["paths"]
    when_imported("torch", lambda torch: fake_cuda(torch, Device.typical(arch)))
    shell = dict(os.environ)
    when_imported("triton", lambda triton: _forget_settings_of(shell))
    Interceptor().install()  # a script with no main guard launches kernels as it is imported
    keep_our_driver(answer_as(Device.typical(arch)))
    # All are imported before any is described: a later import may change what an earlier module's kernels read.
    found = [_find_all([reference, *passed], made, request["pin"]) for reference, passed, made in request["kernels"]]
    answers = [{"error": each} if isinstance(each, str) else describe(*each) for each in found]
    signal.alarm(0)
    channel.send({"kernels": answers})
    if "triton" in sys.modules:
        import_what_it_needs()
    channel.serve(make_ir)
