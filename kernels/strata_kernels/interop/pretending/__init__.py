"""Lets a torch program that asks for `cuda` run with no GPU. Tensors live on the CPU, and claim to be on GPU 0."""

from typing import Any

from strata_kernels.errors import StrataError
from strata_kernels.interop.patches import Patches, check_release
from strata_kernels.runtime.driver import Device
from strata_matrix import ARCHS


class NeedsGpuError(StrataError):
    """A workload that is recorded with no GPU made a call that has no stand-in."""

    @classmethod
    def of(cls, call: str, cause: object = "") -> "NeedsGpuError":
        detail = f" ({str(cause).strip().splitlines()[0][:160]})" if cause else ""
        return cls(
            f"{call} needs a real GPU{detail}, and this workload is being recorded with none. Record it on a machine "
            "with a GPU, or skip that call when the variable STRATA_RECORDING is no-gpu."
        )


def pretend_cuda(torch: Any, card: Device | None = None) -> Patches:
    """`device_queries.answer_as` answers Triton for the same card."""
    from strata_kernels.interop.pretending import compiling, cuda_module, custom_ops, tensors

    check_release(torch)
    patches, card = Patches(), card or Device.typical(ARCHS[0])
    cuda_module.patch_cuda_module(torch, card, patches)
    mode = tensors.keep_on_cpu(patches)
    custom_ops.run_cuda_kernels_on_cpu(mode, patches)
    patches.after_import("torch._dynamo", lambda dynamo: compiling.compile_for_gpu(card, mode, patches))
    return patches
