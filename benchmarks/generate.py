"""Times transformers' `generate` on a Llama of 1.2B parameters, stock and converted as in examples/llama.

    python benchmarks/generate.py [ROUNDS]

The weights are seeded, in bf16. A round makes 32 tokens with each model. Its prompt is longer than any before it, so no
length of the cache repeats, as in a conversation. cuDNN plans anew for each length, so stock is also timed without it.
"""

import copy
import statistics
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

sys.path.insert(0, str(Path(__file__).parents[1] / "examples/llama"))
from llama import convert

TOKENS = 32
SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128256, "num_hidden_layers": 16}


def tokens_per_second(model: LlamaForCausalLM, prompt: torch.Tensor, mask: torch.Tensor, with_cudnn: bool) -> float:
    torch.backends.cuda.enable_cudnn_sdp(with_cudnn)
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = model.generate(prompt, attention_mask=mask, max_new_tokens=TOKENS, do_sample=False)
    torch.cuda.synchronize()
    return (result.numel() - prompt.numel()) / (time.perf_counter() - start)


def main() -> None:
    rounds = int(sys.argv[1]) if sys.argv[1:] else 5
    torch.manual_seed(0)
    config = LlamaConfig(
        **SIZES, num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True, eos_token_id=None
    )
    with torch.device("cuda"):
        stock = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    ours = copy.deepcopy(stock)
    convert(ours)
    contenders = {"ours": (ours, False), "stock": (stock, True), "stock without cuDNN": (stock, False)}
    for case, padding in (("one prompt", [0]), ("a padded batch of 4", [0, 17, 50, 101])):
        rates: dict[str, list[float]] = {name: [] for name in contenders}
        for length in range(128, 128 + (rounds + 1) * TOKENS, TOKENS):
            prompt = torch.randint(config.vocab_size, (len(padding), length)).cuda()
            mask = (torch.arange(length) >= torch.tensor(padding)[:, None]).long().cuda()
            for name, (model, with_cudnn) in contenders.items():
                rates[name].append(tokens_per_second(model, prompt, mask, with_cudnn))
        (_, mine), *peers = ((name, statistics.median(values[1:])) for name, values in rates.items())
        beside = ", ".join(f"{name} {rate:.0f} ({mine / rate:.2f}x)" for name, rate in peers)
        print(f"{case}: ours {mine:.0f} tokens/s, {beside}", flush=True)


if __name__ == "__main__":
    main()
