"""The memory that a launch's arguments reach, saved so that the launch can be run again."""

from collections.abc import Iterable
from typing import Any

from strata_kernels.format.signature import leaves


def tensor_of(leaf: Any) -> Any:
    """The torch tensor that an argument is, describes or reinterprets. None for any other value."""
    import torch

    while not isinstance(leaf, torch.Tensor) and hasattr(leaf, "base"):
        leaf = leaf.base
    return leaf if isinstance(leaf, torch.Tensor) else None


def place_of(tensor: Any) -> tuple[int, int]:
    """Equal for the views of one storage."""
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.nbytes()


def copy_of(data: Any) -> Any:
    """On the same device if there is room, and otherwise on the host."""
    import torch

    try:
        return data.clone()
    except torch.OutOfMemoryError:
        return data.cpu()


class SavedMemory:
    """Whole storages as bytes, since a kernel may write beyond the views that it is given."""

    def __init__(self, values: Iterable[Any]) -> None:
        import torch

        tensors = [tensor for leaf in leaves(list(values)) if (tensor := tensor_of(leaf)) is not None]
        # Writing through these leaves autograd's version counters alone.
        self.live = {
            place_of(tensor): torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
            for tensor in tensors
        }
        self.before = {place: copy_of(data) for place, data in self.live.items()}

    def restore(self) -> None:
        for place, data in self.live.items():
            data.copy_(self.before[place])
