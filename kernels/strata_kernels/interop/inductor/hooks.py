"""The one owner of the patches to torch.compile's code generator.

A recording and the program that it later serves get the same ones, so that both make the same kernels and cache keys.
"""

import contextlib
import functools
import hashlib
import importlib
import json
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from strata_kernels.interop.card_figures import torch_properties
from strata_kernels.interop.device_queries import real_device
from strata_kernels.interop.patches import Patches, check_release
from strata_kernels.interop.triton.compiles import own_compiler
from strata_kernels.runtime import driver
from strata_kernels.runtime.driver import Device

if TYPE_CHECKING:
    from strata_kernels.interop.inductor.keys import GraphKeys

_ROOT = "torch._inductor"
_UNFINISHED = "_strata_unfinished"  # on a kernel: what finishes its compile


def torch_release() -> str:
    return str(sys.modules["torch"].__version__).partition("+")[0]


def has_cpu_kernels(compiled: Any) -> bool:
    """Those are C++, written for the vector width of the CPU that generated them."""
    return "async_compile.cpp" in compiled.source_code


def keep_our_driver(patches: Patches) -> None:
    """Each generated module asks for Triton's own driver, and making that compiles C."""
    patches.after_import(
        f"{_ROOT}.runtime.triton_helpers", lambda module: patches.set(module, "set_driver_to_gpu", lambda: None)
    )


def retarget(autotuner: Any, number: int) -> None:
    """Inductor will compile this generated kernel for that arch."""
    autotuner.device_props = autotuner.device_props._replace(cc=number, major=number // 10)


@contextlib.contextmanager
def for_real_gpu(autotuner: Any) -> Iterator[None]:
    """Within the block, a generated kernel is compiled for the GPU that is there, whichever card it was made for."""
    retarget(autotuner, driver.device(autotuner.device_props.index or 0).number)
    with real_device():
        yield


def _choose_attention_as(card: Device, patches: Patches) -> None:
    from strata_kernels.interop.fake_gpu.attention import choose_attention_as

    if card.number != driver.device(driver.device_ordinal()).number:
        choose_attention_as(card, patches)


def _apply(steps: Mapping[str, Callable[[Any, Patches], None]], patches: Patches) -> None:
    for name, step in steps.items():
        patches.after_import(name, lambda module, step=step: step(module, patches))  # type: ignore[misc]


class InductorHooks:
    """Stands between Inductor and its compiler and caches once it takes them. This one changes little."""

    reads_own_cache = True  # whether torch's cache on this machine may spare Inductor a graph

    def card(self) -> Device:
        """What Inductor generates code for."""
        raise NotImplementedError

    def precompile(self, autotuner: Any, compile_as_usual: Callable[[], None]) -> Callable[[], None] | None:
        """Leaves a generated kernel ready to launch, or gives what will, once the graph's others are started too."""
        return compile_as_usual

    def graphs(self, key: str) -> Iterable[bytes]:
        """Cache entries that come before those of torch's own cache."""
        return ()

    def saw_graph(self, key: str, compiled: Any) -> None:
        """Inductor has generated the code of a graph that is proved."""

    def saw_unproved(self, reason: str) -> None:
        """Inductor will generate a graph's code, whatever any cache holds."""

    @functools.cached_property
    def _keys(self) -> "GraphKeys":
        from strata_kernels.interop.inductor.keys import GraphKeys

        return GraphKeys(self.saw_graph, self.saw_unproved)

    def take_kernels(self, patches: Patches) -> None:
        steps = {
            f"{_ROOT}.config": self._unbundle,
            f"{_ROOT}.runtime.triton_heuristics": self._patch_kernels,
            f"{_ROOT}.async_compile": self._keep_compiles_here,
            # bf16 is lowered.
            f"{_ROOT}.compile_fx": lambda module, patches: patches.set(
                module, "_check_triton_bf16_support", lambda graph: None
            ),
            "torch._dynamo.device_interface": self._allow_pascal,
        }
        _apply(steps, patches)

    def take_graphs(self, patches: Patches, replayed: Device | None = None) -> None:
        """`replayed` is the card that a real GPU of another arch stands in for."""
        if replayed:
            patches.after_import(f"{_ROOT}.compile_fx", lambda _: _choose_attention_as(replayed, patches))
        steps = {
            f"{_ROOT}.config": self._patch_config,
            f"{_ROOT}.runtime.hints": self._pin_card,
            f"{_ROOT}.codecache": self._patch_caches,
            f"{_ROOT}.compile_fx": lambda module, patches: self._keys.patch_compiler(module, patches),
            "torch._functorch._aot_autograd.autograd_cache": self._patch_traces,
        }
        _apply(steps, patches)

    def _unbundle(self, config: Any, patches: Patches) -> None:
        """A bundle would put this machine's cubins into the cache's entries, and launch them out of our sight."""
        check_release(sys.modules["torch"])
        patches.set(config._config["bundle_triton_into_fx_graph_cache"], "default", False)

    def _patch_config(self, config: Any, patches: Patches) -> None:
        patches.set(config._config["shape_padding"], "default", False)  # a benchmark would choose it
        # No entry that we keep has C++ in it, and a server may have another $CXX than the recording had.
        config._cache_config_ignore_prefix.append("cpp.cxx")
        patches.on_undo(lambda: config._cache_config_ignore_prefix.remove("cpp.cxx"))

    def _keep_compiles_here(self, module: Any, patches: Patches) -> None:
        """Its workers would compile out of our sight."""

        def wait(original: Any, compiler: Any, scope: dict[str, Any]) -> None:
            kind = sys.modules[f"{_ROOT}.runtime.triton_heuristics"].CachingAutotuner
            for kernel in [each for each in scope.values() if isinstance(each, kind) and _UNFINISHED in vars(each)]:
                kernel.precompile()
            original(compiler, scope)

        patches.set(module.AsyncCompile, "use_process_pool", classmethod(lambda _: False))
        patches.set(module.AsyncCompile, "warm_pool", classmethod(lambda _: None))
        patches.wrap(module.AsyncCompile, "wait", wait)

    def _pin_card(self, hints: Any, patches: Patches) -> None:
        kind = hints.DeviceProperties
        create = hints.DeviceProperties.create

        def pinned(device: Any) -> Any:
            if device.type != "cuda":
                return create(device)
            card = self.card()
            figures = torch_properties(card) | {"type": "cuda", "index": device.index, "cc": card.number}
            return kind(**{name: figures[name] for name in kind._fields if name in figures})

        patches.set(kind, "create", staticmethod(pinned))

    def _patch_kernels(self, heuristics: Any, patches: Patches) -> None:
        def precompile(original: Any, autotuner: Any, *args: Any, **kwargs: Any) -> None:
            as_usual = functools.partial(original, autotuner, *args, **kwargs)
            # A C++ wrapper launches its cubins by itself.
            if autotuner.device_props.type != "cuda" or autotuner.inductor_meta.get("store_cubin"):
                with own_compiler.set():
                    as_usual()
            elif not autotuner.launchers:
                finish = vars(autotuner).pop(_UNFINISHED, None) or self.precompile(autotuner, as_usual)
                if finish and "static_triton_bundle_key" in kwargs:  # a graph's module is loading, and ends with `wait`
                    setattr(autotuner, _UNFINISHED, finish)
                elif finish:
                    finish()

        if hasattr(heuristics.CachingAutotuner, "_create_compile_options"):  # from torch 2.10
            patches.wrap(heuristics.CachingAutotuner, "precompile", precompile)

    def _patch_traces(self, autograd_cache: Any, patches: Patches) -> None:
        from strata_kernels.interop.inductor.keys import always_trace

        always_trace(autograd_cache, patches)

    def _patch_caches(self, codecache: Any, patches: Patches) -> None:
        from strata_kernels.interop.inductor.keys import is_proved

        def system() -> dict[str, Any]:
            """torch's own hashes all of Triton's files, which is slow, and the entries hold no compiled code."""
            card = self.card()
            triton = importlib.import_module("triton")
            found = {
                "device": {"name": card.name, "sm_count": card.sm_count},
                "version": {"triton": triton.__version__},
            }
            return found | {"hash": hashlib.sha256(json.dumps(found).encode()).hexdigest()}

        def candidates(cache: type, local: bool, remote: Any, key: str) -> Iterator[tuple[Any, ...]]:
            for entry in self.graphs(key) if local and is_proved(key) else ():
                yield pickle.loads(entry), entry, True
            if self.reads_own_cache or key != self._keys.latest:  # a program may load its own artifacts by key
                yield from own_candidates(cache, local, remote, key)

        patches.set(codecache.CacheBase, "get_system", staticmethod(system))
        patches.set(sys.modules["torch.utils._triton"], "triton_hash_with_backend", lambda: system()["hash"].upper())
        if guarded := getattr(codecache, "GuardedCache", None):
            self._keys.patch_cache(codecache, patches)
            own_candidates = guarded.iterate_over_candidates.__func__
            patches.set(guarded, "iterate_over_candidates", classmethod(candidates))

    def _allow_pascal(self, interfaces: Any, patches: Patches) -> None:
        """`has_triton` is imported by name everywhere, and remembers its first answer."""
        has_triton = sys.modules["torch.utils._triton"].has_triton
        asking = Patches()
        capable = type("Capable", (), {"major": 7})
        asking.set(interfaces.CudaInterface.Worker, "get_device_properties", staticmethod(lambda *_: capable))
        # TORCH_LOGS gets here within `import torch`, before there is a fake GPU.
        asking.set(interfaces.CudaInterface, "is_available", staticmethod(lambda: True))
        patches.set(interfaces.CudaInterface, "is_triton_capable", staticmethod(lambda *_: True))
        has_triton.cache_clear()
        try:
            has_triton()
        finally:
            asking.undo()
        patches.on_undo(has_triton.cache_clear)
