"""Decodes an image with diffusers' AutoencoderKL, with strata-kernels' ops in place of torch's.

    python examples/vae/decode.py [--side 1024]

The model has Stable Diffusion's sizes and seeded weights. They are scaled so that its activations go far past 65504, as
those of some real decoders do, and fp16 gives a black image. This compares bf16 with torch's fp32, and exits 1 if they
disagree.
"""

import argparse
import copy
import sys

import torch
from diffusers import AutoencoderKL
from diffusers.models.attention_processor import Attention
from diffusers.models.autoencoders.vae import Decoder
from diffusers.models.resnet import ResnetBlock2D

from strata_kernels import ops


class Conv2d(torch.nn.Conv2d):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ops.conv2d(x, self.weight, self.bias, self.stride, self.padding)


class Linear(torch.nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ops.linear(x, self.weight, self.bias)


class GroupNorm(torch.nn.GroupNorm):
    silu = False

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ops.group_norm(x, self.num_groups, self.weight, self.bias, self.eps, silu=self.silu)


class Attend:
    def __call__(self, block: Attention, x: torch.Tensor, temb: None = None, **_: None) -> torch.Tensor:
        """The pixels are the sequence of one head, whose dim is the 512 channels."""
        pixels = block.group_norm(x).flatten(2).transpose(1, 2)[:, None]
        mixed = block.to_out[0](ops.attention(block.to_q(pixels), block.to_k(pixels), block.to_v(pixels)))
        return x + mixed.view(len(x), *x.shape[2:], -1).permute(0, 3, 1, 2)


def convert(vae: AutoencoderKL) -> None:
    """Switch a model's decoder to our ops, in place."""
    replacements = {torch.nn.Conv2d: Conv2d, torch.nn.Linear: Linear, torch.nn.GroupNorm: GroupNorm}
    for module in [*vae.to(memory_format=torch.channels_last).decoder.modules(), vae.post_quant_conv]:
        if type(module) in replacements:
            module.__class__ = replacements[type(module)]
        elif isinstance(module, Attention):
            module.set_processor(Attend())
        elif isinstance(module, ResnetBlock2D):
            module.norm1.silu, module.norm2.silu, module.nonlinearity = True, True, torch.nn.Identity()
        elif isinstance(module, Decoder):
            module.conv_norm_out.silu, module.conv_act = True, torch.nn.Identity()


def seeded_model() -> AutoencoderKL:
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    vae = AutoencoderKL(**blocks, block_out_channels=[128, 256, 512, 512], layers_per_block=2)
    # Every layer that adds to the residual stream. The norms that read the stream undo the scale.
    for name, parameter in vae.decoder.named_parameters():
        if any(part in name for part in ("conv_in", "conv2", "to_out")):
            parameter.data *= 2**18
    return vae.bfloat16().eval()


@torch.inference_mode()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--side", type=int, default=1024, help="of the image, in pixels")
    side = parser.parse_args().side
    if side < 8 or side % 8:
        parser.error("--side must be a positive multiple of 8")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU, and a torch built for CUDA")

    torch.backends.cudnn.allow_tf32 = False
    with torch.device("cuda"):
        vae, latents = seeded_model(), torch.randn(1, 4, side // 8, side // 8).bfloat16()
    exact = copy.deepcopy(vae).float().decode(latents.float()).sample
    images = {"torch in fp16": copy.deepcopy(vae).half().decode(latents.half()).sample}
    images["torch in bf16"] = vae.decode(latents).sample

    convert(vae)
    peaks = []
    for module in vae.decoder.modules():
        if isinstance(module, Conv2d):
            module.register_forward_pre_hook(lambda _, inputs: peaks.append(inputs[0].abs().max()))
    images["ours in bf16"] = vae.decode(latents).sample
    print(f"The largest input of a convolution is {max(peaks):.1e}. Relative differences from torch in fp32:")
    errors = {name: ((image - exact).norm() / exact.norm()).item() for name, image in images.items()}
    for name, error in errors.items():
        print(f"  {name}: {error:.1e}")
    agree = errors["ours in bf16"] <= 1.25 * errors["torch in bf16"]
    print(f"They {'agree' if agree else 'DISAGREE'}: the limit is 1.25 times the difference of torch's own bf16.")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
