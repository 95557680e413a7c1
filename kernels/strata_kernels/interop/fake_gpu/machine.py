"""Lets a torch program that asks for `cuda` run with no GPU. Tensors live on the CPU, and claim to be on GPU 0."""

from typing import Any

from strata_kernels.interop.patches import Patches, check_release
from strata_kernels.runtime.driver import Device
from strata_matrix import ARCHS


def fake_cuda(torch: Any, card: Device | None = None, *, has_results: bool = False) -> Patches:
    """`device_queries.answer_as` answers Triton for the same card.

    With `has_results`, a simulator runs the kernels, so nothing may stand in for a result.
    """
    from strata_kernels.interop.fake_gpu import cuda_module, custom_ops, tensors, torch_compile, utilities

    check_release(torch)
    patches = Patches()
    card = card or Device.typical(ARCHS[0])
    cuda_module.patch_cuda_module(torch, card, patches, has_results=has_results)
    mode = tensors.keep_on_cpu(patches, has_results=has_results)
    utilities.patch_utilities(mode, patches)
    custom_ops.run_cuda_kernels_on_cpu(mode, patches)
    patches.after_import(
        "torch._dynamo", lambda dynamo: torch_compile.compile_for_gpu(card, mode, patches, has_results=has_results)
    )
    return patches
