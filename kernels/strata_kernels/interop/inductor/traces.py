"""AOTAutograd's cache key leaves out things that change a trace. A stale entry in a wheel would give wrong numbers."""

import sys
from typing import Any

from strata_kernels.interop.patches import Patches


def close_gaps_in_key(autograd_cache: Any, patches: Patches) -> None:
    torch = sys.modules["torch"]

    def is_foreign(node: Any) -> bool:
        op = getattr(getattr(node.target, "overloadpacket", node.target), "_qualified_op_name", "aten::")
        is_subclass = torch.utils._python_dispatch.is_traceable_wrapper_subclass(node.meta.get("example_value"))
        return is_subclass or not op.startswith(("aten::", "prims::"))

    def check(original: Any, module: Any) -> None:
        """The key has their names and not their code. Inductor's cache comes after the trace, so it is still used."""
        graphs = [each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule)]
        if any(is_foreign(node) for graph in graphs for node in graph.nodes):
            raise autograd_cache.BypassAOTAutogradCache("strata-kernels traces custom ops and subclasses again")
        original(module)

    def describe(original: Any, details: Any, *args: Any, **kwargs: Any) -> None:
        """torch 2.11's key lacks both of these."""
        original(details, *args, **kwargs)
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            setattr(details, f"{device}_autocast", torch.get_autocast_dtype(device))
        if torch.get_default_dtype() != torch.float32:
            details.default_dtype = torch.get_default_dtype()

    patches.wrap(autograd_cache, "check_cacheable", check)
    patches.wrap(autograd_cache.AOTAutogradCacheDetails, "__init__", describe)
