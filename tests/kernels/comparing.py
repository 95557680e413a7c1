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


def with_gradients(function, inputs, gradient):
    """The result, and then each input's gradient."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    result = function(*leaves)
    return [result.detach(), *torch.autograd.grad(result, leaves, gradient.to(result.dtype))]


def assert_as_good_as_plain(ours, reference, inputs, gradient):
    """In the result and each gradient, our largest error is at most twice that of a plain implementation.

    `reference(*inputs, dtype=...)` is that one in the inputs' type, and the truth in float64. It runs on the CPU or the
    GPU, wherever the inputs are. Where it happens to be exact, half a step of the largest element is allowed.
    """
    dtype = inputs[0].dtype
    found = with_gradients(ours, inputs, gradient)
    plain = with_gradients(lambda *each: reference(*each, dtype=dtype), inputs, gradient)
    doubles = [each.double() for each in inputs]
    exact = with_gradients(lambda *each: reference(*each, dtype=torch.float64), doubles, gradient)
    for number, (got, rounded, want) in enumerate(zip(found, plain, exact, strict=True)):
        assert got.shape == want.shape
        assert got.dtype == dtype
        if want.numel():
            least = want.abs().max() * torch.finfo(dtype).eps / 2
            allowed = max(2 * (rounded.double() - want).abs().max(), least)
            assert (got.double() - want).abs().max() <= allowed, f"of {f'input {number}' if number else 'the result'}"
    return found
