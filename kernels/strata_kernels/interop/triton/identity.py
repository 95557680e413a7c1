"""A kernel's identity: a hash that stands for all that Triton's front end would read, found without running it.

It covers the syntax of each function that the kernel reaches, and the value of each global that they read. So it
survives moves, comments and other releases of Python and Triton.

It is an allow-list. Whatever it does not know to be covered, it names in `unproved`, and such a kernel is served only
after its IR has been compared. Changing what is hashed makes released wheels miss.
"""

import builtins
import hashlib
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

from strata_kernels.format.signature import (
    MISSING,
    NotAValueError,
    canonical,
    encode_constant,
    reference_to,
    triton_kind,
)
from strata_kernels.interop.triton.settings import is_debugged
from strata_kernels.interop.triton.syntax import Attributes, Syntax, read_syntax

Watched = tuple[Any, str, Any]  # holds while `scope.get(name, MISSING)` is `value`

# Triton's language. The rest of Triton, such as its knobs and driver, tells of the machine.
_LANGUAGE = ("triton.language", "triton.experimental.gluon", "triton._C.libtriton")
_PURE = {"math", "triton:cdiv", "triton:next_power_of_2"}
# The cell fixes the answers of these, and of the driver's get_current_target.
_TORCH_ARCH = "torch.cuda.get_device_capability"
_TRITON_ARCH = "triton.language.target_info"
_PURE_BUILTINS = """
    abs all any bool divmod enumerate float int isinstance len list max min pow print range reversed round sorted str
    sum tuple zip AssertionError NotImplementedError RuntimeError TypeError ValueError
"""
_IMPURE_BUILTINS = vars(builtins).keys() - _PURE_BUILTINS.split()
# A constexpr function runs as Python. Without these statements, it can read only its arguments and its globals.
_IMPURE_SYNTAX = frozenset({"Import", "ImportFrom", "Global", "Nonlocal", "ClassDef", "Set", "SetComp"})
_SCALARS = (type(None), bool, int, float, str)
# Triton's functions that were found to add nothing to an identity, by module and name. It only saves time.
_as_shipped: dict[tuple[str, str], Any] = {}


class Identity:
    def __init__(self, hash: str, unproved: str | None, has_dot: bool, asks_arch: bool, watched: list[Watched]) -> None:
        self.hash = hash
        self.unproved = unproved
        self.has_dot = has_dot
        self.asks_arch = asks_arch
        self.watched = watched  # what must stay as it is for the hash to hold


def identify(kernel: Any, passed: Iterable[Any] = (), read: Callable[[str], Syntax] = read_syntax) -> Identity:
    """`passed` are the functions and classes among its arguments. Device queries must answer for the launch's GPU."""
    walk = _Walk(read)
    walk.function(kernel)
    objects = sorted({id(each): (reference_to(each), each) for each in passed}.values(), key=lambda pair: pair[0])
    if len({name for name, _ in objects}) < len(objects):
        walk.give_up("two of its arguments have one name")
    bound = {name: walk.value(each, name) for name, each in objects if not _own_name(each)}
    if touched := walk.attributes & walk.function_attributes:
        walk.give_up(f"it may read the attribute {min(touched)} of a function")
    digest = hashlib.sha256(canonical([walk.units, bound]).encode()).hexdigest()
    return Identity(digest, walk.unproved, walk.has_dot, walk.asks_arch, list(walk.watched.values()))


class _Walk:
    def __init__(self, read: Callable[[str], Syntax]) -> None:
        self._read = read
        self.units: list[dict[str, Any]] = []
        self.watched: dict[tuple[int, str], Watched] = {}
        self.attributes: set[str] = set()
        self.function_attributes = {"src", "cache_key"}
        self.unproved: str | None = None
        self.has_dot = self.asks_arch = False
        self._seen: dict[int, int] = {}

    def give_up(self, reason: str) -> str:
        self.unproved = self.unproved or reason
        return "unproved"

    def function(self, function: Any) -> int:
        if id(function) in self._seen:
            return self._seen[id(function)]
        index = self._seen[id(function)] = len(self.units)
        plain = function.fn
        syntax = self._read(function.src)
        name = function.__name__
        unit: dict[str, Any] = {"kind": type(function).__name__, "syntax": syntax.text}
        self.units.append(unit)
        self.has_dot |= syntax.has_dot
        self.attributes |= syntax.attributes
        self.function_attributes |= {*vars(function), *getattr(plain, "__dict__", ())}
        if type(plain) is not types.FunctionType or hasattr(plain, "__wrapped__"):
            self.give_up(f"{name} has a decorator that is not Triton's")
            return index
        if not type(function).__module__.startswith("triton."):
            self.give_up(f"{name} is a {type(function).__name__}")
        if private := [attribute for attribute in syntax.attributes if attribute[0] == "_"]:
            self.give_up(f"{name} reads the attribute {min(private)}")
        if impure := syntax.kinds & _IMPURE_SYNTAX:
            self.give_up(f"{name} has {'an import' if any('Import' in kind for kind in impure) else min(impure)} in it")
        if triton_kind(function) == "JITFunction":
            unit["options"] = [bool(function.noinline), is_debugged(function)]
            unit["parameters"] = list(map(_parameter, function.params))
        defaults = [*(plain.__defaults__ or ()), *(plain.__kwdefaults__ or {}).values()]
        unit["defaults"] = [self.value(default, f"a default of {name}") for default in defaults]
        unit["globals"] = self._globals(function, syntax)
        return index

    def _globals(self, function: Any, syntax: Syntax) -> dict[str, Any]:
        plain = function.fn
        bound = {}
        cells = dict(zip(plain.__code__.co_freevars, plain.__closure__ or (), strict=True))
        is_jitted = triton_kind(function) == "JITFunction"
        for name, chain in sorted(syntax.read.items()):
            if is_jitted and name in syntax.parameters and name not in syntax.defaults_read:
                continue
            watched = self._cell(cells[name], name) if name in cells else self._entry(plain.__globals__, name)
            value = watched[2]
            is_local = name in syntax.assigned or name in syntax.arguments
            if is_local and name not in cells and not _may_read_global(function, name, value, syntax):
                continue  # a script's own `x`, say, beside a kernel's
            if value is MISSING:
                # In a jitted function, a local may be read before it is assigned, and is then one of Triton's builtins.
                if name in (("getattr", "hasattr") if is_local and is_jitted else _IMPURE_BUILTINS):
                    self.give_up(f"{function.__name__} calls {name}")
                continue
            self.watched[id(watched[0]), name] = watched
            bound[name] = self.value(value, name, chain, syntax)
        return bound

    @staticmethod
    def _entry(scope: Any, name: str) -> Watched:
        return scope, sys.intern(name), scope.get(name, MISSING)  # the launcher is quickest with the dict's own key

    @staticmethod
    def _cell(cell: types.CellType, name: str) -> Watched:
        from strata_kernels.interop.triton.watching import watch_cell

        return watch_cell(cell, name)

    def value(self, value: Any, path: str, chain: Attributes | None = None, syntax: Syntax | None = None) -> Any:
        """What to hash for a value. `chain` holds the attributes that `syntax` reads from it."""
        kind = triton_kind(value)
        if type(value) in _SCALARS:
            return ["value", encode_constant(value)]
        if kind == "constexpr":
            self.watched[id(value), "value"] = self._entry(vars(value), "value")
            return ["constexpr", self.value(value.value, path)]
        if type(value) is tuple:
            return ["tuple", *(self.value(item, path) for item in value)]
        if kind == "dtype" and type(value).__module__.startswith("triton."):
            if type(value).__name__ == "dtype":
                return ["dtype", str(value)]
            if type(value).__name__ == "pointer_type":
                # Releases differ in how they spell the default address space.
                space = None if value.address_space in (1, "global") else str(value.address_space)
                return ["pointer", self.value(value.element_ty, path), space, bool(getattr(value, "const", False))]
        if isinstance(value, types.ModuleType):
            return self._module(value, path, chain or {}, syntax is None or id(chain) in syntax.whole, syntax)
        if own := _own_name(value):
            self.has_dot |= own.endswith((":dot", ":dot_scaled"))
            self.asks_arch |= own.startswith(_TRITON_ARCH)
            return ["own", own]
        if chain and value is getattr(sys.modules.get("triton.runtime"), "driver", None):
            if chain == {"active": {"get_current_target": {}}} and syntax and not _used_whole(chain, syntax):
                self.asks_arch = True
                return ["arch"]
            return self.give_up(f"it asks Triton's driver, through {path}, for more than the arch")
        if kind == "JITFunction":
            return ["function", self.function(value)]
        if kind == "ConstexprFunction":
            return self._evaluated(value, path) or ["function", self.function(value)]
        if type(value).__module__.startswith(_LANGUAGE) and hasattr(value, "__dataclass_fields__"):
            return self._layout(value, path)
        if isinstance(value, list | dict | set) or (
            hasattr(value, "__dataclass_fields__") and not isinstance(value, type)
        ):
            from strata_kernels.interop.triton.watching import watch_contents

            self.watched[id(value), ""] = watch_contents(value)
        what = f"the class {value.__name__}" if isinstance(value, type) else f"a {type(value).__name__}"
        return self.give_up(f"it reads {path}, which is {what}")

    def _module(self, module: Any, path: str, chain: Attributes, whole: bool, syntax: Syntax | None) -> Any:
        name = module.__name__
        if name in _PURE:
            return ["own", name]
        if whole:
            return self.give_up(f"it uses the module {path} itself, and not only its attributes")
        self.asks_arch |= name == _TRITON_ARCH
        is_own = name.partition(".")[0] == "triton"
        members = {}
        for attribute, rest in sorted(chain.items()):
            member = getattr(module, attribute, MISSING)
            if is_own and _as_shipped.get((name, attribute), MISSING) is member:
                continue
            if f"{name}.{attribute}" == _TORCH_ARCH:
                self.asks_arch = True
                members[attribute] = ["arch"]
                continue
            if not is_own:
                self.watched[id(module), attribute] = self._entry(vars(module), attribute)
            bound = ["absent"] if member is MISSING else self.value(member, f"{path}.{attribute}", rest, syntax)
            # Releases differ in what they have, and where. Only what a program has put there itself is hashed.
            if not (is_own and _is_as_shipped(attribute, bound)):
                members[attribute] = bound
            elif bound[0] == "own" and "dot" not in attribute and not bound[1].startswith(_TRITON_ARCH):
                _as_shipped[name, attribute] = member
        return ["module", name if is_own else "", members]

    def _evaluated(self, function: Any, path: str) -> Any:
        """A function of no arguments is a constant, whatever it asks of the device, torch or the environment."""
        if function.signature.parameters or id(function) in self._seen:
            return None
        try:
            result = function()
        except Exception:
            return None  # it may sit in a branch that is never compiled
        inside = _Walk(self._read)
        inside._seen = dict.fromkeys(self._seen, 0)
        inside.function(function)  # for its globals alone, which may change after the first launch
        self.watched |= inside.watched
        self.function_attributes |= {*vars(function), *vars(function.fn)}
        self.asks_arch = True
        return ["returns", self.value(result, f"the result of {path}")]

    def _layout(self, value: Any, path: str) -> Any:
        try:
            return ["layout", encode_constant(value)]
        except NotAValueError as error:
            return self.give_up(f"it reads {path}, which holds {error}")


def _parameter(param: Any) -> list[Any]:
    kind = "constexpr" if param.is_constexpr else getattr(param, "annotation_type", "")
    flags = ("is_const", "do_not_specialize", "do_not_specialize_on_alignment")
    return [kind, *(bool(getattr(param, flag, False)) for flag in flags)]


def _may_read_global(function: Any, name: str, value: Any, syntax: Syntax) -> bool:
    """For a name that the function also assigns. Triton reads a global first, if it is of a kind that it allows."""
    if triton_kind(function) != "JITFunction":
        return name in syntax.defaults_read or _names_global(function.fn.__code__, name)
    lenient = getattr(
        getattr(sys.modules.get("triton.knobs"), "compilation", None), "allow_non_constexpr_globals", False
    )
    return bool(
        lenient
        or name in syntax.defaults_read
        or name in vars(builtins)
        or name in function.fn.__globals__.get("__annotations__", ())
        or triton_kind(value)
        or isinstance(value, types.ModuleType | type)
        or getattr(value, "__triton_builtin__", False)
        or str(getattr(value, "__module__", "")).startswith(_LANGUAGE)
    )


def _names_global(code: types.CodeType, name: str) -> bool:
    """A comprehension, lambda or inner function has code of its own."""
    inner = (each for each in code.co_consts if type(each) is types.CodeType)
    return name in code.co_names or any(_names_global(each, name) for each in inner)


def _used_whole(chain: Attributes, syntax: Syntax) -> bool:
    """Whether any link but the last is used for itself."""
    return bool(chain) and (id(chain) in syntax.whole or any(_used_whole(rest, syntax) for rest in chain.values()))


def _is_as_shipped(attribute: str, bound: Any) -> bool:
    if bound[0] == "module":
        return not bound[2] and bound[1].rpartition(".")[2] == attribute
    return bool(bound[0] == "absent" or (bound[0] == "own" and bound[1].rpartition(":")[2] == attribute))


def _own_name(value: Any) -> str | None:
    """`module:name` of a function or class of Triton's language, or of `math`."""
    plain = value.fn if triton_kind(value) in ("JITFunction", "ConstexprFunction") else value
    name = getattr(plain, "__name__", None)
    link = plain
    if not isinstance(name, str):
        return None
    # A wrapper copies __module__ but not globals. It may be Triton's around a program's function, or the reverse.
    while link is not None:
        if not isinstance(link, types.FunctionType | types.BuiltinFunctionType | type):
            return None
        module = str(link.__globals__.get("__name__") if type(link) is types.FunctionType else link.__module__)
        if not (module.startswith(_LANGUAGE) or module in _PURE or f"{module}:{name}" in _PURE):
            return None
        link = getattr(link, "__wrapped__", None)
    # The public name first: the module that defines an object moves between releases.
    is_public = getattr(sys.modules["triton.language"], name, None) is value
    return f"{'triton.language' if is_public else plain.__module__}:{name}"
