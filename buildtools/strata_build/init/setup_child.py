"""Runs a setup.py up to its call of `setup`, and writes down the package and extensions that it asks for.

setuptools is the real one. torch is stood in for, so that it need not be installed, and the answers are those of a
machine with one given GPU. Whatever the stand-in does not know and is asked to decide is written down as a guess.
"""

import contextlib
import importlib.metadata
import json
import os
import runpy
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

import packaging.version
import setuptools
from setuptools.command.build_ext import build_ext

# A setup.py may import these, which pip would install for it. They are stood in for only where they are absent.
_HELPERS = ("wheel", "pkg_resources", "ninja", "pybind11", "cmake", "skbuild", "setuptools_scm")
_OTHER_DEVICES = ("xpu", "mps", "mtia", "backends.mps")
_guesses: list[str] = []


class _ReachedSetup(BaseException):
    pass


class _Unknown(type):
    """A class that may be called and subclassed, and whose attributes are like it. To read its value is a guess."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Unknown(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls

    def _guess(cls, value: Any) -> Any:
        _guesses.append(cls.__name__)
        return value

    def __bool__(cls) -> bool:
        return bool(cls._guess(False))

    def __iter__(cls) -> Any:
        return cls._guess(iter(()))

    def __str__(cls) -> str:
        return str(cls._guess(""))

    def __fspath__(cls) -> str:
        return str(cls._guess(os.devnull))

    def __eq__(cls, other: object) -> bool:
        return cls is other or (not isinstance(other, type) and cls._guess(False))

    __hash__ = type.__hash__

    def _refuse(cls, *others: Any) -> Any:
        raise TypeError(f"the value of {cls._guess(cls.__name__)} is not known")

    __lt__ = __le__ = __gt__ = __ge__ = __int__ = __float__ = __index__ = __len__ = __getitem__ = _refuse
    __add__ = __radd__ = __sub__ = __mul__ = __rmul__ = __truediv__ = __floordiv__ = _refuse


class _Module(ModuleType):
    def __getattr__(self, name: str) -> Any:
        # A setup.py tells other vendors' builds by what more their torch.version has.
        if name.startswith("__") or self.__name__ == "torch.version":
            raise AttributeError(name)
        return _Unknown(f"{self.__name__}.{name}", (), {})


class _Version(str):
    """torch's compares as a version does."""

    def _minus(self, other: Any) -> int:
        own = packaging.version.Version(self)
        others = packaging.version.Version(".".join(map(str, other)) if isinstance(other, tuple | list) else str(other))
        return (own > others) - (own < others)

    def __lt__(self, other: Any) -> bool:
        return self._minus(other) < 0

    def __le__(self, other: Any) -> bool:
        return self._minus(other) <= 0

    def __gt__(self, other: Any) -> bool:
        return self._minus(other) > 0

    def __ge__(self, other: Any) -> bool:
        return self._minus(other) >= 0


class _TorchExtension(setuptools.Extension):
    def __init__(self, name: str, sources: list[Any], *args: Any, **options: Any) -> None:
        self.dlink = bool(options.pop("dlink", False) or options.pop("dlink_libraries", None))
        super().__init__(name, list(map(os.fspath, sources)), *args, **options)


class _BuildExtension(build_ext):
    @classmethod
    def with_options(cls, **options: Any) -> type:
        return cls


class _Finder:
    def __init__(self, packages: tuple[str, ...], known: dict[str, dict[str, Any]]) -> None:
        self._packages = packages
        self._known = known

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_ours = name.partition(".")[0] in self._packages
        return ModuleSpec(name, self, is_package=True) if is_ours else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self._known.get(module.__name__, {}))


def _torch(release: str, cuda: str, number: int, home: str) -> dict[str, dict[str, Any]]:
    """What each of its modules knows."""
    major, minor = divmod(number, 10)
    builder = {"CUDAExtension": _TorchExtension, "CppExtension": _TorchExtension, "BuildExtension": _BuildExtension}
    builder |= dict.fromkeys(("ROCM_HOME", "HIP_HOME", "SYCL_HOME", "ROCM_VERSION"))  # type: ignore[arg-type]
    paths = ("include_paths", "library_paths", "_get_cuda_arch_flags")
    card = _Unknown("torch.cuda.get_device_properties()", (), {"major": major, "minor": minor})
    return {
        "torch": {
            "__version__": _Version(release),
            "__file__": os.path.join(home, "torch/__init__.py"),
            "compiled_with_cxx11_abi": lambda: True,
        },
        "torch._C": {"_GLIBCXX_USE_CXX11_ABI": True},
        "torch.version": {
            "__version__": release,
            "cuda": cuda,
            "hip": None,
            "rocm": None,
            "xpu": None,
            "debug": False,
            "git_version": "",
        },
        "torch.torch_version": {"TorchVersion": _Version},
        "torch.backends.cuda": {"is_built": lambda: True},
        **{f"torch.{name}": dict.fromkeys(("is_available", "is_built"), lambda: False) for name in _OTHER_DEVICES},
        "torch.cuda": {
            "is_available": lambda: True,
            "_is_compiled": lambda: True,
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "is_bf16_supported": lambda including_emulation=True: including_emulation or major >= 8,
            "get_device_capability": lambda device=None: (major, minor),
            "get_device_properties": lambda device=None: card,
            "get_arch_list": lambda: [f"sm_{number}"],
        },
        "torch.utils.cpp_extension": {
            **builder,
            **dict.fromkeys(paths, lambda *args, **kwargs: []),
            "CUDA_HOME": home,
            "_find_cuda_home": lambda: home,
            "IS_LINUX": True,
            **dict.fromkeys(("IS_WINDOWS", "IS_MACOS", "IS_HIP_EXTENSION"), False),
            "is_ninja_available": lambda: True,
        },
    }


def _helpers(torch: str) -> dict[str, dict[str, Any]]:
    """setuptools no longer has pkg_resources, and many a setup.py still compares versions with it."""

    def get_distribution(name: str) -> SimpleNamespace:
        version = torch if name == "torch" else importlib.metadata.version(name)
        return SimpleNamespace(version=version, parsed_version=packaging.version.parse(version))

    resources = {"parse_version": packaging.version.parse, "packaging": packaging, "get_distribution": get_distribution}
    return {
        "pkg_resources": resources | {"DistributionNotFound": importlib.metadata.PackageNotFoundError},
        "skbuild": {"setup": _setup},
        "pybind11": {"get_include": lambda user=False: os.devnull},  # torch has its headers
    }


def _setup(ext_modules: Any = None, **others: Any) -> None:
    raise _ReachedSetup(list(ext_modules or ()), others)


def _package(given: dict[str, Any]) -> dict[str, Any]:
    """As `SetupPackage`. setup.cfg may say what the call does not."""
    named = ("name", "version", "packages", "py_modules", "package_dir")
    distribution = setuptools.Distribution({name: given[name] for name in named if given.get(name)})
    distribution.parse_config_files()
    modules = (name.partition(".")[0] for name in [*(distribution.packages or ()), *(distribution.py_modules or ())])
    return {
        "name": distribution.metadata.name,
        "version": distribution.metadata.version,
        "modules": list(dict.fromkeys(modules)),
        "root": (distribution.package_dir or {}).get("", ""),
    }


def _described(extension: Any) -> dict[str, Any]:
    """As `GivenExtension`."""
    given = extension.extra_compile_args
    device, host = (given.get("nvcc", []), given.get("cxx", [])) if isinstance(given, dict) else (given, given)
    linked = [flag[2:] for flag in extension.extra_link_args if flag.startswith("-l")]
    same = ("name", "sources", "include_dirs", "define_macros", "undef_macros", "extra_objects")
    return {name: getattr(extension, name) for name in same} | {
        "device_flags": device,
        "host_flags": host,
        "libraries": [*extension.libraries, *linked],
        "dlink": extension.dlink,
        "py_limited_api": bool(extension.py_limited_api),
    }


def _is_foreign(extension: Any) -> bool:
    """The file's own commands compile it. One of C or C++ alone has no kernels, and stays in the package."""
    sources = list(map(os.fspath, extension.sources))
    return not sources or any(name.endswith(".cu") or not os.path.splitext(name)[1] for name in sources)


def _run() -> dict[str, Any]:
    sys.argv = ["setup.py", "bdist_wheel"]
    sys.path.insert(0, os.getcwd())
    try:
        runpy.run_path(os.path.abspath("setup.py"), run_name="__main__")
    except _ReachedSetup as reached:
        listed = [each for each in reached.args[0] if not isinstance(each, _Unknown)]
        others = [each for each in listed if not isinstance(each, _TorchExtension)]
        answer: dict[str, Any] = {
            "extensions": [_described(each) for each in listed if isinstance(each, _TorchExtension)],
            "foreign": [each.name for each in others if _is_foreign(each)],
        }
        guessed = len(_guesses)
        with contextlib.suppress(Exception):  # the folder's name will do
            answer["package"] = _package(reached.args[1])
        del _guesses[guessed:]  # they decide no table
        return answer
    except (Exception, SystemExit) as error:
        return {"error": f"{type(error).__name__}: {error}".strip().partition("\n")[0]}
    return {"error": "it never calls setup()"}


def main(out: str, torch: str, cuda: str, number: str) -> None:
    known = _torch(torch, cuda, int(number), os.environ["CUDA_HOME"])
    sys.meta_path.insert(0, _Finder(("torch",), known))
    sys.meta_path.append(_Finder(_HELPERS, _helpers(torch)))
    for name in known:
        __import__(name)
    for module in (setuptools, importlib.import_module("distutils.core")):
        vars(module).update(setup=_setup)
    answer = json.loads(
        json.dumps(_run(), default=lambda value: os.fspath(value) if hasattr(value, "__fspath__") else [*value])
    )
    with open(out, "w", encoding="utf-8") as file:
        json.dump(answer | {"guesses": _guesses}, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
