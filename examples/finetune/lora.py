"""Fine-tunes a small seeded Llama with LoRA, once with eager attention and once with attn_implementation="strata".

    python examples/finetune/lora.py [--dtype bf16] [--steps 40]

It trains on batches that are padded on the right, padded on the left and packed, with gradient checkpointing.
It exits 1 unless the two losses fall together.
"""

import argparse
import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig

from strata_kernels import flash_attn

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
VOCABULARY = 64
IGNORED = -100
LOSS_SCALE = 256  # keeps fp16's gradients from underflowing


def documents(step: int, longest: int) -> list[torch.Tensor]:
    """Each repeats a phrase of its own, which takes attention to predict. So a wrong mask shows in the loss."""
    draw = torch.Generator().manual_seed(step % 4)
    lengths = [longest, *torch.randint(8, longest, (3,), generator=draw).tolist()]
    return [torch.randint(VOCABULARY, (5,), generator=draw).repeat(length)[:length] for length in lengths]


def batch_of(texts: list[torch.Tensor], form: str) -> dict[str, torch.Tensor]:
    labels = [torch.cat([torch.tensor([IGNORED]), text[1:]]) for text in texts]
    positions = [torch.arange(len(text)) for text in texts]
    columns = {"input_ids": texts, "labels": labels, "position_ids": positions}
    if form == "packed":
        return {name: torch.cat(rows)[None].cuda() for name, rows in columns.items()}
    columns["attention_mask"] = [torch.ones_like(text) for text in texts]
    pad = torch.nn.utils.rnn.pad_sequence
    return {name: pad(rows, True, IGNORED if name == "labels" else 0, form).cuda() for name, rows in columns.items()}


def losses_with(attention: str, form: str, options: argparse.Namespace) -> torch.Tensor:
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": VOCABULARY, "num_hidden_layers": 2}
    config = LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.06, use_cache=False)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=DTYPES[options.dtype])
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "k_proj", "v_proj"])).cuda().train()
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 3e-3)
    losses = []
    for step in range(options.steps):
        loss = model(**batch_of(documents(step, options.longest), form)).loss
        (loss * LOSS_SCALE).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtype", choices=DTYPES, default="fp16")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--longest", type=int, default=300)
    options = parser.parse_args()
    flash_attn.register_with_transformers()

    verdicts = []
    for form in ("right", "left", "packed"):
        eager, ours = (losses_with(attention, form, options) for attention in ("eager", "strata"))
        apart = ((ours - eager) / eager).abs().max()
        ends = f"eager {eager[0]:.3f} to {eager[-1]:.3f}, ours {ours[0]:.3f} to {ours[-1]:.3f}"
        print(f"{form:7} {ends}, {apart:.2%} apart at most")
        verdicts.append(apart < 0.02 and ours[-1] < ours[(options.steps - 1) % 4])
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
