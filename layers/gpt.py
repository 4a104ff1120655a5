"""The families from before Llama, with LayerNorm and an MLP that has no gate: GPT-2, GPT-J and GPT-NeoX."""

from functools import partial

from support.models.families import ROPE_KEYS, Family

GPT = {"embed": "transformer.wte", "blocks": "transformer.h", "norm": "transformer.ln_f", "head": "lm_head"}
GPT2 = GPT | {
    "positions": "transformer.wpe",
    "attn_norm": "ln_1",
    "qkv": "attn.c_attn",
    "out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}
GPTJ = GPT | {
    "attn_norm": "ln_1",
    "q": "attn.q_proj",
    "k": "attn.k_proj",
    "v": "attn.v_proj",
    "out": "attn.out_proj",
    "up": "mlp.fc_in",
    "down": "mlp.fc_out",
}
NEOX = {
    "embed": "gpt_neox.embed_in",
    "blocks": "gpt_neox.layers",
    "norm": "gpt_neox.final_layer_norm",
    "head": "embed_out",
    "attn_norm": "input_layernorm",
    "qkv": "attention.query_key_value",
    "out": "attention.dense",
    "mlp_norm": "post_attention_layernorm",
    "up": "mlp.dense_h_to_4h",
    "down": "mlp.dense_4h_to_h",
}

_SYNONYMS = {  # of Llama's keys
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_positions": "max_position_embeddings",
    "rotary_pct": "partial_rotary_factor",
    "rotary_emb_base": "rope_theta",
    "activation_function": "hidden_act",
    **dict.fromkeys(["layer_norm_epsilon", "layer_norm_eps"], "rms_norm_eps"),
}
_gpt = partial(Family, norm="layer", synonyms=_SYNONYMS)
_GPT_KEYS = "n_embd n_layer n_head n_inner n_positions activation_function layer_norm_epsilon"
_GPT = {"hidden_act": "gelu_new", "rms_norm_eps": 1e-5}
_NEOX = {"hidden_act": "gelu", "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.25}

FAMILIES = {
    "gpt2": _gpt(
        GPT2,
        _GPT | {"tie_word_embeddings": True},
        f"{_GPT_KEYS} scale_attn_weights scale_attn_by_inverse_layer_idx",
        biased="qkv out up down",
        traits="transposed",
    ),
    "gptj": _gpt(
        GPTJ,
        _GPT | {"rotary_dim": 64, "use_parallel_residual": True},
        _GPT_KEYS,
        biased="up down head",
        traits="interleaved",
    ),
    "gpt_neox": _gpt(
        NEOX,
        _NEOX | {"attention_bias": True, "use_parallel_residual": True},
        f"{ROPE_KEYS} layer_norm_eps rotary_pct rotary_emb_base",
        biased="up down",
        optional_bias="qkv out",
        traits="qkv_by_head",
    ),
}
