"""How close is close enough, and the awkward views that the tests hand to the ops."""

import torch


def assert_matches(got, want, noise=2e-5):
    """Each element is the float64 one, rounded once, give or take `noise` times the rms of its row.

    The default allows for sums in fp32 and no more, so a second rounding fails.
    """
    assert got.shape == want.shape
    if not got.numel():
        return
    info = torch.finfo(got.dtype)
    rounding = want.abs().clamp(min=info.tiny) * info.eps / 2
    allowed = rounding + noise * want.square().mean(-1, keepdim=True).sqrt()
    excess = ((got.double() - want).abs() / allowed).nan_to_num(nan=torch.inf)
    worst = tuple(map(int, torch.unravel_index(excess.argmax(), excess.shape)))
    assert excess[worst] <= 1, f"at {worst}: {got[worst]}, not {want[worst]}; {int((excess > 1).sum())} are wrong"


def misaligned(tensor):
    """The same values, starting one element into their storage."""
    return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def padded(tensor, columns=16):
    """The same values, with NaN between the rows."""
    wide = tensor.new_full((*tensor.shape[:-1], tensor.shape[-1] + columns), torch.nan)
    return wide[..., : tensor.shape[-1]].copy_(tensor)


def transposed(tensor):
    """The same values, with the last two dimensions swapped in memory."""
    return tensor.mT.contiguous().mT


def strided(tensor):
    """The same values, with NaN between all elements."""
    return torch.stack([tensor, torch.full_like(tensor, torch.nan)], -1)[..., 0]


class Fenced:
    """A poisoned `out` in the middle of a larger buffer, to show that an op writes all of it and nothing else."""

    def __init__(self, like, *shape, margin=16):
        self._buffer = like.new_full((*shape[:-2], shape[-2] + 2, shape[-1] + 2 * margin), torch.nan)
        self.out = self._buffer[..., 1:-1, margin:-margin]

    def assert_intact(self):
        assert int((~self._buffer.isnan()).sum()) == self.out.numel()
