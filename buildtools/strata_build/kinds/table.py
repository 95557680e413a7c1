"""Every kind of kernel that a wheel can hold."""

from strata_build.kinds import cuda_library, inductor
from strata_build.kinds.compiler_run import building as compiler_run
from strata_build.kinds.cuda_kernel import building as cuda_kernel
from strata_build.kinds.extension import building as extension
from strata_build.kinds.protocol import KindModule
from strata_build.kinds.triton import planning as triton

# Those whose jobs take longest come first, so that no core is idle at the end.
KINDS: tuple[KindModule, ...] = (extension, compiler_run, cuda_library, cuda_kernel, triton, inductor)
