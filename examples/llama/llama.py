"""Runs Hugging Face transformers' Llama with strata-kernels' attention, linear and norm in place of torch's.

    python examples/llama/llama.py                                       a small seeded model, on a padded batch
    python examples/llama/llama.py HuggingFaceTB/SmolLM2-135M-Instruct   any Llama checkpoint, by name or folder

It decodes greedily with the stock model, feeds the same tokens to the converted one, and compares their logits at each
step. It exits 1 if they disagree.
"""

import argparse
import sys

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from strata_kernels import flash_attn, ops

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class Linear(torch.nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ops.linear(x, self.weight, self.bias)


class RMSNorm(LlamaRMSNorm):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ops.rms_norm(x, self.weight.shape, self.weight, self.variance_epsilon)


def convert(model: LlamaForCausalLM) -> None:
    """Switch a model to our ops, in place. Its weights stay as they are."""
    flash_attn.register_with_transformers()
    model.set_attn_implementation("strata")
    for module in model.modules():
        module.__class__ = {torch.nn.Linear: Linear, LlamaRMSNorm: RMSNorm}.get(type(module), type(module))


def seeded_model() -> LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = {"hidden_size": 640, "intermediate_size": 1376, "vocab_size": 1001, "num_hidden_layers": 4}
    # Wider than the default, so that attention is far from uniform and a wrong mask would show.
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=8, num_key_value_heads=2, initializer_range=0.04))


@torch.inference_mode()
def decode(
    model: LlamaForCausalLM,
    prompt: torch.Tensor,
    mask: torch.Tensor,
    steps: int,
    forced: list[torch.Tensor] | None = None,
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The logits of the prompt and of each step after it, and the tokens chosen: the likeliest, or those `forced`."""
    output = model(prompt, mask, use_cache=True)
    logits, tokens = [output.logits[mask].float()], []
    for step in range(steps):
        tokens.append(forced[step] if forced else output.logits[:, -1:].argmax(-1))
        mask = torch.nn.functional.pad(mask, (0, 1), value=True)
        output = model(tokens[-1], mask, past_key_values=output.past_key_values, use_cache=True)
        logits.append(output.logits.float())
    return logits, tokens


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", nargs="?")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--dtype", choices=DTYPES, default="fp16")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU, and a torch built for CUDA")

    dtype, tokenizer = DTYPES[args.dtype], None
    if args.checkpoint:
        model = LlamaForCausalLM.from_pretrained(args.checkpoint, dtype=dtype)
        tokenizer = AutoTokenizer.from_pretrained(args.checkpoint)
        prompt = tokenizer(args.prompt, return_tensors="pt").input_ids
        padding = [0]
    else:
        model = seeded_model().to(dtype)
        prompt = torch.randint(model.config.vocab_size, (3, 301))
        padding = [0, 37, 290]
    mask = torch.arange(prompt.shape[1]) >= torch.tensor(padding)[:, None]
    model, prompt, mask = model.cuda().eval(), prompt.cuda(), mask.cuda()

    stock, tokens = decode(model, prompt, mask, args.steps)
    convert(model)
    ours, _ = decode(model, prompt, mask, args.steps, tokens)

    errors = torch.stack([(mine - theirs).norm() / theirs.norm() for mine, theirs in zip(ours, stock, strict=True)])
    # Both models round at every layer, in different places.
    limit = 10 * torch.finfo(dtype).eps
    print(f"Relative difference of the logits: prefill {errors[0]:.1e}, decode {errors[1:].max():.1e} at worst.")
    if tokenizer:
        _, generated = decode(model, prompt, mask, args.steps)
        print(args.prompt + tokenizer.decode(torch.cat(generated, 1)[0]))
    agree = bool(errors.max() <= limit)
    print(f"They {'agree' if agree else 'DISAGREE'}: the limit for {args.dtype} is {limit:.1e}.")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
