"""`attn_implementation="strata"`, beside the same seeded model with eager attention."""

import pytest
import torch

from strata_kernels import flash_attn
from strata_kernels.flash_attn import for_transformers

transformers = pytest.importorskip("transformers")
pytestmark = [
    pytest.mark.op("attention", evidence=False),
    pytest.mark.launcher,
    pytest.mark.parametrize("dtype", [torch.half], ids=["fp16"]),
]
LENGTH = 24
SIZES = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 50, "num_hidden_layers": 2, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.15}
MODELS = {
    "llama": {},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 16},
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},  # it has sinks
    "bert": {"attention_probs_dropout_prob": 0, "hidden_dropout_prob": 0},
}


@pytest.fixture
def masks(monkeypatch):
    """The whole masks that reached the kernels, which take quadratic memory."""
    seen = []
    attend = for_transformers.attend_any_width

    def noting(op, layout, q, k, v, pattern, wants_lse):
        seen.extend([] if pattern.mask is None else [pattern.mask])
        return attend(op, layout, q, k, v, pattern, wants_lse)

    monkeypatch.setattr(for_transformers, "attend_any_width", noting)
    return seen


def both(name, device, dtype, kind=None, **changes):
    flash_attn.register_with_transformers()
    for attention in ("strata", "eager"):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(name, **SIZES | MODELS.get(name, {}) | changes)
        options = {"attn_implementation": attention, "experts_implementation": "eager", "dtype": dtype}
        yield (kind or transformers.AutoModel).from_config(config, **options).to(device)


def batch_of(form, device):
    places = torch.arange(LENGTH, device=device).expand(2, -1)
    limits = torch.tensor([[LENGTH], [9]], device=device)
    return {
        "whole": {},
        "right": {"attention_mask": places < limits},
        "left": {"attention_mask": places >= LENGTH - limits},
        "holes": {"attention_mask": places % 5 != 2},
        "packed": {"position_ids": places % (limits // 2)},
    }[form]


@pytest.mark.parametrize(
    ("name", "form"),
    [("llama", form) for form in ("whole", "right", "left", "holes", "packed")]
    + [("gemma2", "right"), ("gemma2", "packed"), ("gpt_oss", "left"), ("bert", "right")],
)
def test_states_and_gradients(device, dtype, masks, name, form):
    tokens = torch.randint(1, 50, (2, LENGTH), device=device)
    batch = batch_of(form, device)
    present = batch.get("attention_mask", tokens > 0)
    weights = torch.randn(int(present.sum()), 64, device=device)
    results = []
    for model in both(name, device, dtype, use_cache=False):
        states = model(tokens, **batch).last_hidden_state[present].float()
        (states * weights).sum().backward()
        results.append([states, model.get_input_embeddings().weight.grad.float()])
    for ours, eager in zip(*results, strict=True):
        assert (ours - eager).norm() < 0.02 * eager.norm()
    assert bool(masks) == (form == "holes")


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("name", "changes"), [("llama", {}), ("mistral", {"sliding_window": 5})], ids=["all", "window"]
)
def test_generating_from_a_padded_batch(device, dtype, cache, name, changes):
    tokens = torch.randint(1, 50, (2, LENGTH), device=device)
    options = {"cache_implementation": cache, "output_logits": True, "return_dict_in_generate": True}
    # Both are made to choose the same tokens.
    options |= {"max_new_tokens": 3, "sequence_bias": [[[7], 1e4]], "disable_compile": True}
    ours, eager = (
        torch.stack(model.generate(tokens, **batch_of("left", device), **options).logits)
        for model in both(name, device, dtype, transformers.AutoModelForCausalLM, **changes)
    )
    assert (ours - eager).norm() < 0.02 * eager.norm()
