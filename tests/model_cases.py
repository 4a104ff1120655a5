"""The tiny models' configurations, ways to edit their files, and transformers' logits and loss for them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
from support.models.families import FAMILIES, IN_LAYERS

START = list(range(20, 34))
SEQUENCES = [START + [1, 2, 3, 4, 5, 6, 7, 8, 9], list(range(60, 80)), START + [1, 2, 9, 9, 9, 9], START[:10] + [7] * 9]


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 300.0} | settings}


LONG = {"long_factor": [2.0, 3.0, 5.0], "short_factor": [1.0, 1.5, 2.0], "partial_rotary_factor": 0.75}
LOCAL_AND_GLOBAL = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 4.0},
}
OLD = {"original_max_position_embeddings": 64}
CASES = {name: (name, {}) for name in [*FAMILIES, *IN_LAYERS, *tiny.WRAPPED]} | {
    "gpt2 scales": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "scale_attn_weights": False, "n_inner": 40}),
    "neox serial": ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "rotary_pct": 1.0}),
    "tied, biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "head_dim": 12}),
    "linear": ("llama", rope("linear", factor=3.0)),
    "dynamic": ("llama", rope("dynamic", factor=3.0)),
    "llama3": ("llama", rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **OLD)),
    "yarn": ("qwen3", rope("yarn", factor=4.0, **OLD)),
    "yarn mscale": ("qwen2", rope("yarn", factor=4.0, mscale=2.0, mscale_all_dim=0.5, truncate=False, **OLD)),
    "longrope long": ("phi3", rope("longrope", **LONG) | {"original_max_position_embeddings": 16}),
    "longrope short": ("phi3", rope("longrope", **LONG) | OLD | {"sliding_window": 6}),
    "window": ("mistral", {"sliding_window": 5}),
    "upper window": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "multipliers": ("granite", {"embedding_multiplier": 3.0, "residual_multiplier": 0.4,
                                "attention_multiplier": 0.2, "logits_scaling": 2.0}),
    "soft caps": ("gemma2", {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0,
                             "sliding_window": 5, "query_pre_attn_scalar": 9}),
    "two ropes": ("gemma3_text", {"sliding_window": 5, "layer_types": list(LOCAL_AND_GLOBAL),
                                  "rope_parameters": LOCAL_AND_GLOBAL, "query_pre_attn_scalar": 9}),
    "mistral inside": ("mistral3", {"model_type": "mistral", "sliding_window": None}),
    "unturned window": ("smollm3", {"use_sliding_window": True, "sliding_window": 5, "no_rope_layers": [0, 1]}),
    "some layers dense": ("qwen3_moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3],
                                        "norm_topk_prob": False, "use_sliding_window": True, "sliding_window": 5}),
    "experts in a loop": ("mixtral", {"intermediate_size": 21, "sliding_window": 5, "norm_topk_prob": False}),
    "another activation": ("qwen3_5_text", {"hidden_act": "gelu"}),
    "gemma4 experts": ("gemma4", tiny.GEMMA_EXPERTS),
    "gemma4 own values": ("gemma4_text", {"attention_k_eq_v": False, "attention_bias": True}),
}  # fmt: skip


def slow(*cases):
    """Return these cases of a parametrized test, marked for `make test-all`."""
    return [pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.slow) for case in cases]


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in drop}))


def their_logits(model, sequences=SEQUENCES):
    return tuple(model(torch.tensor([ids])).logits[0] for ids in sequences)


def loss_of(logits, sequences=SEQUENCES):
    return sum(
        torch.nn.functional.cross_entropy(one[:-1], torch.tensor(ids[1:])) for one, ids in zip(logits, sequences)
    )


def edit_weights(folder, changes):
    tensors = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()} | changes
    save_file({name: value for name, value in tensors.items() if value is not None}, folder / "model.safetensors")


# What a researcher might add to the decoder. The later names look like a checkpoint's own, or like peft's.
ADDED = {
    "gain": torch.tensor(1.5),
    "blocks.0.gain": torch.tensor(2.5),
    "blocks.1.extra.weight": torch.arange(6.0).view(2, 3),
    "blocks.1.q.gain": torch.tensor([0.5, 0.25]),
    "blocks.1.down.gain": torch.tensor([0.75]),
    "blocks.1.count": torch.tensor(2**40 + 1),
    "embed.seen": torch.tensor([True, False]),
}
LOOKALIKES = """
    gate rows inv_freq added.gain extra.norm.weight extra.layers.0.weight norm.extra.weight ln_f.weight lm_head.weight
    embed.bias blocks.0.rows blocks.0.norm.weight blocks.0.extra.up.weight blocks.0.extra.layers.1.weight
    blocks.0.extra.lora_A blocks.0.extra.lora_A.weight blocks.0.extra.inv_freq blocks.0.attn.bias blocks.0.ln_1.weight
    blocks.0.mlp.up_proj.weight blocks.0.q_norm.gain
""".split()  # noqa: SIM905
ADDED |= {name: torch.full((2,), float(number)) for number, name in enumerate(LOOKALIKES)}


def add_tensors(model):
    """Put the ADDED tensors in a model's state dict, as an edited model.py would."""
    model.register_state_dict_post_hook(lambda module, state, *_: state.update(ADDED))
    return model


def assert_holds(stored, tensors):
    """With their shapes and their types."""
    torch.testing.assert_close({name: stored[name].read() for name in tensors}, tensors, atol=0, rtol=0)
