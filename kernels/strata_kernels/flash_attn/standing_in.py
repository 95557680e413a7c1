"""Answers for the flash-attn package, to `import` and to importlib.metadata, where the real one is of no use."""

import importlib
import importlib.abc
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from packaging.utils import canonicalize_name

from strata_kernels.flash_attn import bert_padding, flash_attn_interface, rotary
from strata_kernels.runtime.cache import replayed_arch

NAME = "flash_attn"
VERSION = "2.8.3"  # the release whose arguments these functions have
_MODULES = {
    NAME: flash_attn_interface,
    f"{NAME}.bert_padding": bert_padding,
    f"{NAME}.flash_attn_interface": flash_attn_interface,
    f"{NAME}.layers": None,
    f"{NAME}.layers.rotary": rotary,
}
_FILES = {"METADATA": f"Metadata-Version: 2.1\nName: {NAME}\nVersion: {VERSION}\n", "top_level.txt": f"{NAME}\n"}


def install() -> bool:
    """From now on `import flash_attn` gives these functions, unless the real package runs on the current GPU.

    It returns whether it does. Call it before importing a library that looks for flash-attn, such as transformers.
    """
    if _FINDER in sys.meta_path:
        return True
    if _does_real_one_run():
        return False
    for name in [name for name in sys.modules if name.partition(".")[0] == NAME]:
        del sys.modules[name]
    sys.meta_path.insert(0, _FINDER)
    return True


def _does_real_one_run() -> bool:
    replayed = replayed_arch()
    if not importlib.util.find_spec(NAME) or (replayed and "cp-async" not in replayed.features):
        return False
    try:
        x = torch.zeros(1, 1, 1, 64, dtype=torch.float16, device="cuda")
        importlib.import_module(NAME).flash_attn_func(x, x, x)
    except (ImportError, AttributeError, OSError, RuntimeError):  # built for another torch or card, or another major
        return False
    return True


class _Release(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return _FILES.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path


class _Finder(importlib.metadata.DistributionFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        source = _MODULES[module.__name__]
        vars(module).update({name: getattr(source, name) for name in source.__all__} if source else {})
        if module.__name__ == NAME:
            vars(module).update(__version__=VERSION, flash_attn_interface=flash_attn_interface)

    def find_distributions(self, context: Any = importlib.metadata.DistributionFinder.Context()) -> Iterable[_Release]:  # noqa: B008
        is_wanted = context.name is None or canonicalize_name(context.name) == canonicalize_name(NAME)
        return [_Release()] if is_wanted else []


_FINDER = _Finder()
