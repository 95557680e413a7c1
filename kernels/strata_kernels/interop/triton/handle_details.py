"""The attributes of Triton's compiled kernel, from a manifest's row."""

import collections
import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDAOptions
from triton.compiler import ASTSource
from triton.compiler.compiler import AsmDict

from strata_kernels import _launcher
from strata_kernels.errors import LaunchError
from strata_kernels.format.entries import Variant, show
from strata_kernels.format.manifest import Manifest
from strata_kernels.format.signature import MISSING, Arguments, Spec, accepts, spec_of, without_hints
from strata_kernels.runtime.driver import current_stream
from strata_kernels.runtime.launchers import Launcher, LaunchFunction, as_function
from strata_kernels.runtime.loading import check_devices, load_function
from strata_kernels.runtime.selection import Selection
from strata_matrix import Arch


def details(handle: Any, wanted: str) -> dict[str, Any]:
    """The wanted attribute, if a handle has it, and those that come with it at no cost."""
    kernel, manifest, variant = handle._built
    if wanted == "asm":
        return {"asm": _stages(manifest, variant)}
    if wanted == "kernel":
        return {"kernel": handle.asm["cubin"]}
    if wanted in ("function", "_run"):
        selection, launcher = handle._loaded
        return {
            "function": load_function(selection, variant)[1],
            "_run": _runner(handle._parameters, selection, variant, launcher),
        }
    if wanted == "src":
        types = dict.fromkeys(kernel.arg_names, "constexpr")
        types |= {name: without_hints(spec) for name, spec in variant.signature.items()}
        return {
            "src": ASTSource(
                kernel, types, {name: variant.meta[name] for name in types if name not in variant.signature}
            )
        }
    return {} if "name" in vars(handle) else _figures(manifest.cell.arch, variant)


def _figures(arch: Arch, variant: Variant) -> dict[str, Any]:
    fields = {name: field.default for name, field in CUDAOptions.__dataclass_fields__.items()}
    fields |= variant.options.on(arch.features)._asdict()
    fields |= {"name": variant.entry, "hash": variant.sha256, "tensordesc_meta": variant.descriptors}
    fields |= {"num_warps": variant.threads // 32, "shared": variant.shared, "tmem_size": variant.tensor_memory}
    fields |= {"global_scratch_size": variant.scratch[0], "global_scratch_align": variant.scratch[1]}
    fields |= {"profile_scratch_size": 0, "profile_scratch_align": 1}
    fields |= {"target": GPUTarget("cuda", arch.number, 32), "arch": arch.name}
    # Registers go to a thread in eights, and to a block in fours of warps.
    warps_that_fit = 65536 // (32 * max(8, -(-variant.registers // 8) * 8)) // 4 * 4
    return {
        "name": variant.entry,
        "hash": variant.sha256,
        "metadata": _metadata_class(tuple(fields))(**fields),
        "packed_metadata": (fields["num_warps"], fields["num_ctas"], variant.shared),
        "metadata_group": {},
        "n_regs": variant.registers,
        "n_spills": variant.spills // 4,
        "n_max_threads": min(1024, 32 * warps_that_fit),
    }


@functools.cache
def _metadata_class(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("KernelMetadata", fields)


class _Stages(AsmDict):  # type: ignore[misc]
    def __missing__(self, stage: str) -> Any:
        if stage != "sass":
            raise KeyError(f"{stage}: this handle has only {', '.join(self)} and sass. A wheel holds no IR")
        return super().__missing__(stage)


def _stages(manifest: Manifest, variant: Variant) -> dict[str, Any]:
    ptx = manifest.read(variant.ptx, variant.ptx_sha256).decode()
    return _Stages(manifest.stages(), ptx=ptx, cubin=manifest.read(variant.cubin, variant.sha256))


def _runner(names: tuple[str, ...], selection: Selection, variant: Variant, launcher: Launcher) -> Callable[..., None]:
    """Triton's launcher takes anything on trust. This one refuses what breaks an assumption of the image."""
    ordinal = selection.device.ordinal

    def check(bound: Arguments, device: int) -> Launcher:
        check_devices(variant.label, bound)
        if device != ordinal:
            raise LaunchError(f"This handle of {variant.label} is for GPU {ordinal}, and was launched on GPU {device}.")
        if absent := [name for name in names if name not in bound]:
            raise LaunchError(f"{variant.label} needs a value for {absent[0]}. A handle takes constexprs too.")
        for name, spec in variant.signature.items():
            if not _may_pass(spec, bound[name]):
                raise LaunchError(
                    f"This handle of {variant.label} was built for {name} as {show(spec)}, and this value is not "
                    "that. Get a handle with arguments like these, or launch the kernel itself."
                )
        return launcher

    roles = tuple(name not in variant.signature for name in names)
    start = _launcher.Dispatcher(variant.label, names, roles, (MISSING,) * len(names), len(names), check).run
    is_plan = isinstance(launcher, _launcher.LaunchPlan)
    no_keywords = dict[str, Any]()

    def run(
        x: int, y: int, z: int, stream: int, _: Any, __: Any, about: Any, enter: Any, leave: Any, *args: Any
    ) -> None:
        if about and enter:
            enter(about)
        if is_plan:
            start((x, y, z), args, no_keywords, stream)
        else:
            with _on_stream(stream, ordinal):
                start((x, y, z), args, no_keywords)
        if about and leave:
            leave(about)

    return run


def _may_pass(spec: Spec, value: Any) -> bool:
    if spec == "none" or (isinstance(spec, dict) and "const" in spec):
        return True  # it is folded into the image, and torch.compile passes a placeholder
    if isinstance(spec, list):
        return isinstance(value, tuple) and len(value) == len(spec) and all(map(_may_pass, spec, value))
    if isinstance(spec, str) and spec.block and hasattr(value, "layout"):
        return bool(spec_of(value)["descriptor"] == spec)  # type: ignore[call-overload, index]
    if not (isinstance(spec, str) and spec.is_pointer):
        return accepts(spec, value)
    address = value.data_ptr() if hasattr(value, "data_ptr") else 0 if value is None else value
    return type(address) is int and not (spec.hint and address % 16)


def _on_stream(stream: int, ordinal: int) -> contextlib.AbstractContextManager[Any]:
    if stream == current_stream(ordinal):
        return contextlib.nullcontext()
    cuda = sys.modules["torch"].cuda
    chosen = cuda.ExternalStream(stream, ordinal) if stream else cuda.default_stream(ordinal)
    return cuda.stream(chosen)  # type: ignore[no-any-return]


def launch_by_name(handle: Any, enter: Any, leave: Any) -> LaunchFunction:
    """`enter` and `leave` are Triton's launch hooks, or None."""
    kernel, _, variant = handle._built
    selection, launcher = handle._loaded
    launch_image = as_function(launcher, variant)

    def launch(grid: Any, bound: Arguments) -> Any:
        if enter or leave:
            sizes = grid(variant.meta | bound) if callable(grid) else grid
            values = (bound[name] for name in kernel.arg_names)
            about = handle.launch_metadata(sizes, current_stream(selection.device.ordinal), *values)
        if enter:
            enter(about)
        launch_image(grid, bound)
        if leave:
            leave(about)
        return handle

    return launch
