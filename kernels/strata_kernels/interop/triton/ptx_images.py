"""Makes plain Triton give the driver its PTX, for a simulator, which cannot run machine code."""

import sys
from typing import Any

from strata_kernels.interop.patches import Patches


def load_ptx() -> Patches:
    patches = Patches()

    def load(original: Any, compiled: Any) -> Any:
        if "ptx" in compiled.asm:
            compiled.kernel = compiled.asm["ptx"].encode()
        return original(compiled)

    def patch(triton: Any) -> None:
        patches.wrap(sys.modules["triton.compiler.compiler"].CompiledKernel, "_init_handles", load)

    patches.apply_to("triton", patch)
    return patches
