"""Turns exported kernels into PTX. It runs on the locked Python with one locked Triton, and imports nothing of ours.

It reads one job a line and answers with one line. Each job runs in a fork: Triton 3.2's output depends on what its
process compiled before, and either release may abort.
"""

import __future__

import importlib
import json
import linecache
import os
import re
import resource
import select
import signal
import sys
import tempfile
import types
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend
from triton.runtime.driver import driver

OLD = triton.__version__.startswith("3.2.")
METADATA = ("name", "num_warps", "shared", "tmem_size", "global_scratch_size", "global_scratch_align")


class Opaque:
    """Stands for a global that could not be exported. That is harmless until compiled code uses it."""

    def __init__(self, name: str, reason: str) -> None:
        self._problem = f"{name} {reason}"
        self.__triton_builtin__ = True

    def __getattr__(self, name: str) -> Any:
        raise (AttributeError if name.startswith("_") else NameError)(self._problem)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NameError(self._problem)

    def __bool__(self) -> bool:
        raise NameError(self._problem)

    def __eq__(self, other: object) -> bool:
        raise NameError(self._problem)

    __hash__ = object.__hash__


def constexpr_function(function: Callable[..., Any]) -> Any:
    def call(*args: Any, _builder: Any = None, **kwargs: Any) -> Any:
        plain = [getattr(arg, "value", arg) if isinstance(arg, tl.constexpr) else arg for arg in args]
        result = function(*plain, **{k: v.value if isinstance(v, tl.constexpr) else v for k, v in kwargs.items()})
        return result if _builder is None else tl.constexpr(result)

    call.__triton_builtin__ = True  # type: ignore[attr-defined]
    return call


class Program:
    """An export, brought back to life: each function gets a scope of its own."""

    def __init__(self, job: dict[str, Any]) -> None:
        self.job = job
        self.defined: dict[int, Any] = {}

    def unit(self, index: int) -> Any:
        if index in self.defined:
            return self.defined[index]
        unit = self.job["units"][index]
        name, bindings = unit["name"], unit["globals"]
        file = f"{name}_{index}.py"
        linecache.cache[file] = (len(unit["source"]), None, unit["source"].splitlines(keepends=True), file)
        scope: dict[str, Any] = {"__name__": f"unit{index}"}
        # Functions may call each other, so each is known before its helpers are bound. Only defaults are needed first.
        scope |= {key: self.value(bindings[key], key) for key in unit["defaults_read"] if key in bindings}
        exec(compile(unit["source"], file, "exec", __future__.annotations.compiler_flag), scope)
        function = scope.pop(name)
        function.__annotations__ = dict.fromkeys(unit.get("constexprs", ()), tl.constexpr)
        if unit["kind"] == "JITFunction":
            function = triton.jit(**unit["options"])(function)
        elif unit["kind"] == "ConstexprFunction":
            function = constexpr_function(function) if OLD else triton.constexpr_function(function)
        # Triton's own hashing trips on dead branches and on device queries.
        function.hash = f"{self.job['identity']}{index}"
        self.defined[index] = function
        scope |= {key: self.value(binding, key) for key, binding in bindings.items()}
        return function

    def value(self, binding: dict[str, Any], name: str) -> Any:
        match binding:
            case {"value": encoded}:
                return self.constant(encoded)
            case {"constexpr": {"opaque": kind}} | {"opaque": kind}:
                return Opaque(name, f"is a {kind}, which cannot be exported. Pass what it gives as a constexpr")
            case {"constexpr": inner}:
                return tl.constexpr(self.value(inner, name))
            case {"tuple": items}:
                return tuple(self.value(item, name) for item in items)
            case {"dict": pairs}:
                return {self.value(key, name): self.value(item, name) for key, item in pairs}
            case {"unit": index}:
                return self.unit(index)
            case {"returns": result, "kind": kind}:
                answer = self.value(result, name)
                return (lambda: answer) if kind == "function" else self.folding(lambda: answer)
            case {"capability": True}:
                return lambda device=None: divmod(self.job["arch"], 10)
            case {"namespace": members}:
                module = types.ModuleType(name)
                vars(module).update({key: self.value(item, f"{name}.{key}") for key, item in members.items()})
                return module
        module_name, _, attribute = binding["import"].partition(":")
        try:
            module = importlib.import_module(module_name)
            return getattr(module, attribute) if attribute else module
        except (ImportError, AttributeError):
            return Opaque(name, f"is {binding['import']}, which Triton {triton.__version__} lacks")

    @staticmethod
    def folding(function: Callable[[], Any]) -> Any:
        def call(_builder: Any = None, _semantic: Any = None) -> Any:
            return function() if _builder is None and _semantic is None else tl.constexpr(function())

        call.__triton_builtin__ = True  # type: ignore[attr-defined]
        return call

    def constant(self, encoded: Any) -> Any:
        match encoded:
            case list():
                return tuple(map(self.constant, encoded))
            case {"float": text}:
                return float(text)
            case {"dtype": name}:
                return tl.dtype(name)
            case {"function": reference}:
                return self.value(self.job["functions"][reference], reference)
        return encoded


def specialise(program: Program) -> Any:
    kernel, job = program.unit(0), program.job
    constants: dict[tuple[int, ...], Any] = {}
    aligned: list[tuple[int, ...]] = []

    def type_at(path: tuple[int, ...], spec: Any) -> Any:
        if isinstance(spec, list):
            return tuple(type_at((*path, index), item) for index, item in enumerate(spec))
        if isinstance(spec, dict) or spec == "none" or spec.endswith(":1"):
            constants[path] = (
                program.constant(spec["const"]) if isinstance(spec, dict) else None if spec == "none" else 1
            )
            return "constexpr"
        if spec.endswith(":16"):
            aligned.append(path)
        return spec.partition(":")[0]

    specs = job["signature"] | {name: {"const": value} for name, value in job["constants"].items()}
    signature = {name: type_at((index,), specs[name]) for index, name in enumerate(kernel.arg_names)}
    if not OLD:
        return ASTSource(kernel, signature, constants, {path: [["tt.divisibility", 16]] for path in aligned})
    if any(isinstance(kind, tuple) or kind.startswith("tensordesc") for kind in signature.values()):
        raise TypeError("Triton 3.2 takes neither tuples nor descriptors as arguments")
    return ASTSource(
        kernel,
        {name: kind for name, kind in signature.items() if kind != "constexpr"},
        {kernel.arg_names[index]: value for (index,), value in constants.items()},
        triton.backends.compiler.AttrsDescriptor.from_hints({index: 16 for (index,) in aligned}),
    )


def compile_job(job: dict[str, Any]) -> dict[str, Any]:
    """Triton's own stages, stopping before ptxas and without its cache."""
    target = GPUTarget("cuda", job["arch"], 32)
    driver.set_active(types.SimpleNamespace(get_current_target=lambda: target))
    kernel = job["units"][0]
    os.environ.update(kernel.get("environment", {}))
    job["options"]["debug"] |= kernel["options"].get("debug", False)
    source = specialise(Program(job))
    backend = make_backend(target)
    options = backend.parse_options(job["options"] | {"ptx_version": job["ptx_version"]})
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    stages: dict[str, Any] = {}
    if OLD:
        backend.add_stages(stages, options)
        module = source.make_ir(options, backend.get_codegen_implementation(), backend.get_module_map(), context)
    else:
        backend.add_stages(stages, options, source.language)
        codegen = backend.get_codegen_implementation(options)
        module = source.make_ir(target, options, codegen, backend.get_module_map(), context)
    metadata = {"target": target, **vars(options)}
    module = stages["ttir"](module, metadata)
    narrow_dot = bool(re.search(r"tt\.dot\b.*tensor<[\dx]+x(b?f16|i8|f8)", str(module)))
    module = stages["ttgir"](module, metadata)
    if OLD and "versionMajor = 1" in str(module) and re.search(r"tt\.trans\b.*memdesc", str(module)):
        # With Volta's matrix instructions, it gives a tile that is transposed in shared memory the wrong swizzle.
        return {
            "error": "it would miscompile a tl.trans that feeds a tl.dot; load that tile transposed",
            "transient": False,
        }
    for stage in ("llir", "ptx"):
        module = stages[stage](module, metadata)
    return {name: metadata.get(name) or 0 for name in METADATA} | {
        "ptx": module,
        "triton": triton.__version__,
        "narrow_dot": narrow_dot,
        "hidden_parameters": 0 if OLD else 2,
        "profile_scratch_size": metadata.get("profile_scratch_size") or 0,
        "descriptors": metadata.get("tensordesc_meta") or [],
    }


def explain(error: BaseException) -> dict[str, Any]:
    """The innermost cause, with the line of the user's code that led to it."""
    place = ""
    while True:
        node, text = getattr(error, "node", None), getattr(error, "src", None)
        if text and getattr(node, "lineno", 0):
            function = re.search(r"def\s+(\w+)", text)
            line = text.splitlines()[node.lineno - 1].strip()  # type: ignore[union-attr]
            place = f" (in {function[1] if function else 'the kernel'}: `{line[:160]}`)"
        if not error.__cause__:
            break
        error = error.__cause__
    message = getattr(error, "error_message", None) or f"{type(error).__name__}: {error}"
    return {"error": f"{message.strip()[:500]}{place}", "transient": isinstance(error, OSError | MemoryError)}


def run_forked(job: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryFile() as log:
        reader, writer = os.pipe()
        if not (child := os.fork()):
            signal.alarm(job["time_limit"])
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
            try:
                answer = compile_job(job)
            except Exception as error:
                answer = explain(error)
            with open(writer, "w") as pipe:
                json.dump(answer, pipe)
            os._exit(0)
        os.close(writer)
        with open(reader) as pipe:
            # Input before an answer can only be its end: the build has gone, and its work is not wanted.
            if pipe not in select.select([pipe, sys.stdin], [], [])[0]:
                os.kill(child, signal.SIGKILL)
                sys.exit()
            text = pipe.read()
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        log.seek(0)
        output = log.read(1 << 20).decode(errors="replace")
    said = re.search(r"(LLVM ERROR|Assertion|error):? .*", output)
    return (json.loads(text) if status == 0 else {"status": status}) | {"said": said[0][:300] if said else ""}


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    importlib.import_module("triton.compiler.code_generator")
    importlib.import_module("triton.language.extra.cuda")
    for line in sys.stdin:
        print(json.dumps(run_forked(json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
