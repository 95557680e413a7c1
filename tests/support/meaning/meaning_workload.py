"""Each launch, with the number that plain Triton gives."""

import json

import meaning_kernels as kernels
import torch
import triton
from triton.experimental.gluon.language import BlockedLayout
from triton.tools.tensor_descriptor import TensorDescriptor

RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))


def tensor(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device="cuda")


def cases():
    three = tensor([2.0, 3.0, 4.0])
    found = {
        "narrow_sums": (320032, tensor([100] * 32, torch.int8), tensor([0] * 256, torch.float16)),
        "probes_a_module": (41,),
        "early_default": (12,),
        "reinterprets": (2, tensor([0x4000], torch.int16)),
        "null_pointer": (5, None),
        "widened": (20, 3),
        "by_enum": (601, kernels.Side.RIGHT, kernels.Level.LOW),
        "by_field": (35, kernels.Span(2, 9), kernels.Span(0, 5)),
        "aggregated": (21, 7),
        "asks_environment": (8,),
        "multiply_add": (10, three),
        "is_below_five": (0, 2**63 + 3),
        "first_of_tile": (256, TensorDescriptor.from_tensor(tensor([[1.0] * 16] * 16), [16, 16])),
        "laid_out": (2, three, BlockedLayout([1], [32], [4], [0])),
    }
    if RELEASE < (3, 8):
        return found | {"through_block_pointer": (9, three)}
    return found | {"any_number": (30, 10, 20)}


def launch(name, *arguments, **options):
    out = tensor([-1], torch.int32)
    getattr(kernels, name)[(1,)](out, *(arguments or cases()[name][1:]), **options)
    return out


def main():
    return {name: [launch(name).item(), right] for name, (right, *_) in cases().items()}


if __name__ == "__main__":
    print(json.dumps(main()))
