"""Imports a project's modules as they would be on one arch, and exports its kernels. One process an arch."""

import difflib
import importlib
import json
import sys
import traceback
from pathlib import Path
from typing import Any

from strata_kernels.format.signature import NotAValueError, encode_constant, function_reference, triton_kind
from strata_kernels.interop.cpu_as_cuda import pretend_cuda
from strata_kernels.interop.device_queries import answer_as
from strata_kernels.interop.import_hooks import when_imported
from strata_kernels.interop.launches import Interceptor
from strata_kernels.interop.source import export, unwrap
from strata_kernels.runtime.driver import Device
from strata_matrix import arch_for


class NotFoundError(Exception):
    pass


def find(reference: str) -> Any:
    module_name, _, name = reference.partition(":")
    try:
        found = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        raise NotFoundError(_why_not_imported(module_name, error)) from None
    for part in name.split("."):
        if not hasattr(found, part):
            kernels = [key for key, value in vars(found).items() if triton_kind(unwrap(value)) == "JITFunction"]
            close = difflib.get_close_matches(part, kernels, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"Its kernels are: {', '.join(kernels[:20]) or 'none'}."
            raise NotFoundError(f"{module_name} has no function {name}. {hint}")
        found = getattr(found, part)
    if triton_kind(unwrap(found)) not in ("JITFunction", "ConstexprFunction"):
        raise NotFoundError(f"{reference} is not a Triton kernel. Decorate it with @triton.jit.")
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


def describe(reference: str, passed: list[str]) -> dict[str, Any]:
    kernel = find(reference)
    if triton_kind(kernel) != "JITFunction" or getattr(kernel, "is_gluon", bool)():
        raise NotFoundError(f"{reference} is not a @triton.jit kernel. Gluon kernels are not supported.")
    functions = {name: find(name) for name in passed}
    for name, function in functions.items():
        if function_reference(function) != name:
            raise NotFoundError(f"name the function {name} where it is defined: {function_reference(function)}.")
    exported = export(kernel, functions.values())
    defaults = {}
    for param in kernel.params:
        try:
            if param.has_default:
                defaults[param.name] = encode_constant(param.default)
        except NotAValueError:
            continue  # callers must give it
    return {
        "identity": exported.identity,
        "units": exported.units,
        "functions": exported.functions,
        "has_dot": exported.has_dot,
        "reference": function_reference(kernel),
        "parameters": kernel.arg_names,
        "constexprs": [param.name for param in kernel.params if param.is_constexpr],
        "annotated": [param.name for param in kernel.params if getattr(param, "annotation_type", "")],
        "defaults": defaults,
    }


def main() -> None:
    request = json.loads(Path("request.json").read_bytes())
    result = Path("result.json").absolute()
    arch = arch_for(request["arch"])
    assert arch
    sys.path[:0] = request["paths"]
    when_imported("torch", pretend_cuda)
    Interceptor().install()  # a script with no main guard launches kernels as it is imported
    answer_as(Device.typical(arch))
    answers = []
    for reference, passed in request["kernels"]:
        try:
            answers.append(describe(reference, passed))
        except NotFoundError as error:
            answers.append({"error": str(error)})
    result.write_text(json.dumps(answers), encoding="utf-8")


if __name__ == "__main__":
    main()
