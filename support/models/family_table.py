"""The model families: a table of what differs. families.py reads a config.json by it."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Sparse:
    """A family's layers that have experts."""

    feed_forward: str  # its class in layers/blocks.py
    names: dict[str, str]  # over the family's own
    apart: str = ""  # what checkpoints that store each expert by itself call its gate, its up and its down
    transposed: bool = False  # an expert's matrices are stored (inputs, outputs)


@dataclass(frozen=True)
class Family:
    names: dict[str, str]  # the decoder's modules, and what checkpoints call them; one that is unnamed or "" is absent
    defaults: dict[str, Any] = field(default_factory=dict)  # of config.json keys, beyond DEFAULTS
    norm: str = "rms"  # rms, layer, or gemma: rms whose weight is stored less one
    biased: str = ""  # matrices that always have a bias
    optional_bias: str = "q k v out"  # matrices that have one under `attention_bias`
    sliding: str = "none"  # layers that have a window: none, all, upper, pattern, switched or unturned
    traits: str = ""  # which of Config's transposed, interleaved, qkv_by_head and wide_qk_norm are true
    keys: str = ""  # of config.json, that it reads beside its `defaults` and those that config_keys.py lists for all
    mixer: str = "attention"  # any other is a class in layers/blocks.py
    sparse: Sparse | None = None
    ends_in_full_attention: bool = False  # whatever config.json says of the last layer
    scales_embedding: bool | None = None  # by the root of the width; by default, where the norm is gemma
    in_memory: dict[str, str] = field(default_factory=dict)  # where transformers renames a module as it loads
    carried: tuple[str, ...] = ()  # how the keys start of tensors that are not used, and pass into the export


# What checkpoints call the modules.

LLAMA = {
    "embed": "model.embed_tokens",
    "blocks": "model.layers",
    "norm": "model.norm",
    "head": "lm_head",
    "attn_norm": "input_layernorm",
    "q": "self_attn.q_proj",
    "k": "self_attn.k_proj",
    "v": "self_attn.v_proj",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
QK_NORMS = {"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}
POST_NORMS = {"attn_post_norm": "post_attention_layernorm", "mlp_post_norm": "post_feedforward_layernorm"}
GEMMA = LLAMA | POST_NORMS | {"mlp_norm": "pre_feedforward_layernorm"}
GLM = LLAMA | {"gate": "", "up": "", "gate_up": "mlp.gate_up_proj"}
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
OLMO = LLAMA | QK_NORMS | POST_NORMS | {"attn_norm": "", "mlp_norm": ""}

_NO_MLP = {"gate": "", "up": "", "down": ""}
_STACKS = {"experts_up": "mlp.experts.gate_up_proj", "experts_down": "mlp.experts.down_proj"}
_QWEN_EXPERTS = _NO_MLP | _STACKS | {"router": "mlp.gate"}
_MIXTRAL_EXPERTS = {name: theirs.replace("mlp", "block_sparse_moe") for name, theirs in _QWEN_EXPERTS.items()}
_SHARED_EXPERT = {
    "gate": "mlp.shared_expert.gate_proj",
    "up": "mlp.shared_expert.up_proj",
    "down": "mlp.shared_expert.down_proj",
    "shared_gate": "mlp.shared_expert_gate",
}
_GEMMA_EXPERTS = {
    "mlp_norm": "",
    "dense_norm": "pre_feedforward_layernorm",
    "dense_post_norm": "post_feedforward_layernorm_1",
    "experts_norm": "pre_feedforward_layernorm_2",
    "experts_post_norm": "post_feedforward_layernorm_2",
    "experts_up": "experts.gate_up_proj",
    "experts_down": "experts.down_proj",
    "router_proj": "router.proj",
    "router_input_scale": "router.scale",
    "router_output_scale": "router.per_expert_scale",
}

# What transformers assumes for a key that config.json leaves out.

DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 2048}
GPT_DEFAULTS = {"hidden_act": "gelu_new", "rms_norm_eps": 1e-5}
NEOX_DEFAULTS = {
    "hidden_act": "gelu",
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
    "partial_rotary_factor": 0.25,
    "use_parallel_residual": True,
}
GLM_DEFAULTS = {"head_dim": 128, "rms_norm_eps": 1.5625e-7, "attention_bias": True, "partial_rotary_factor": 0.5}
GEMMA_DEFAULTS = {
    "hidden_act": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
GEMMA2 = GEMMA_DEFAULTS | {"sliding_window_pattern": 2, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
GEMMA3 = GEMMA_DEFAULTS | {"sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4}
GEMMA3 |= {"num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 131072}
_GEMMA4 = {
    "hidden_act": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "max_position_embeddings": 131072,
    "head_dim": 256,
    "global_head_dim": 512,
    "num_key_value_heads": 4,
    "attention_multiplier": 1.0,
    "sliding_window": 512,
    "sliding_window_pattern": 6,
    "enable_moe_block": False,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
_QWEN3_5 = {
    "max_position_embeddings": 32768,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_MINISTRAL3 = {
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 262144,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}
_GPT_OSS = {
    "head_dim": 64,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "attention_bias": True,
    "sliding_window": 128,
    "sliding_window_pattern": 2,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
    "swiglu_alpha": 1.702,
    "rope_theta": 1.5e5,
    "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096},
}

_ROPE_KEYS = "rope_theta rope_scaling rope_parameters original_max_position_embeddings"
LLAMA_KEYS = f"{_ROPE_KEYS} head_dim num_key_value_heads"
_GPT_KEYS = "n_embd n_layer n_head n_inner n_positions activation_function layer_norm_epsilon"
_QWEN_KEYS = f"{LLAMA_KEYS} layer_types use_sliding_window max_window_layers"
_GEMMA_KEYS = f"{LLAMA_KEYS} layer_types hidden_activation attn_logit_softcapping final_logit_softcapping"
# These families came after rope_scaling, and have only rope_parameters.
_NEW_KEYS = "rope_theta rope_parameters head_dim num_key_value_heads layer_types"
_EXPERT_KEYS = "num_experts num_local_experts num_experts_per_tok router_aux_loss_coef"
_QWEN3_5_KEYS = f"""
    {_NEW_KEYS} attn_output_gate mrope_section mlp_only_layers mamba_ssm_dtype mtp_num_hidden_layers
    mtp_use_dedicated_embeddings
"""
_GEMMA4_KEYS = f"""
    {_NEW_KEYS} hidden_activation final_logit_softcapping partial_rotary_factor attention_k_eq_v per_layer_config
    num_global_key_value_heads num_experts top_k_experts moe_intermediate_size num_kv_shared_layers
    use_double_wide_mlp vocab_size_per_layer_input
"""
_QWEN3_5_DENSE = Family(
    LLAMA | QK_NORMS,
    _QWEN3_5,
    norm="gemma",
    keys=_QWEN3_5_KEYS,
    mixer="gated_attention",
    scales_embedding=False,
    carried=("mtp.",),  # a small model that drafts tokens
)

# By config.json's model_type.
FAMILIES = {
    "gpt2": Family(
        GPT2,
        GPT_DEFAULTS | {"tie_word_embeddings": True},
        norm="layer",
        biased="qkv out up down",
        traits="transposed",
        keys=f"{_GPT_KEYS} scale_attn_weights scale_attn_by_inverse_layer_idx",
    ),
    "gptj": Family(
        GPTJ,
        GPT_DEFAULTS | {"rotary_dim": 64, "use_parallel_residual": True},
        norm="layer",
        biased="up down head",
        traits="interleaved",
        keys=_GPT_KEYS,
    ),
    "gpt_neox": Family(
        NEOX,
        NEOX_DEFAULTS,
        norm="layer",
        biased="up down",
        optional_bias="qkv out",
        traits="qkv_by_head",
        keys=f"{_ROPE_KEYS} layer_norm_eps rotary_pct rotary_emb_base",
    ),
    "llama": Family(LLAMA, keys=f"{LLAMA_KEYS} mlp_bias"),
    "mistral": Family(
        LLAMA,
        {"sliding_window": 4096},
        optional_bias="",
        sliding="all",
        keys=f"{LLAMA_KEYS} layer_types",
    ),
    "qwen2": Family(
        LLAMA,
        {"sliding_window": 4096},
        biased="q k v",
        optional_bias="",
        sliding="upper",
        keys=_QWEN_KEYS,
    ),
    "qwen3": Family(LLAMA | QK_NORMS, {"sliding_window": 4096, "head_dim": 128}, sliding="upper", keys=_QWEN_KEYS),
    "granite": Family(
        LLAMA,
        {"attention_multiplier": 1.0},
        keys=f"{LLAMA_KEYS} mlp_bias embedding_multiplier residual_multiplier logits_scaling",
    ),
    "gemma2": Family(GEMMA, GEMMA2, norm="gemma", sliding="pattern", keys=_GEMMA_KEYS),
    "gemma3_text": Family(GEMMA | QK_NORMS, GEMMA3, norm="gemma", sliding="pattern", keys=_GEMMA_KEYS),
    "phi3": Family(
        GLM | {"q": "", "k": "", "v": "", "qkv": "self_attn.qkv_proj"},
        {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096},
        optional_bias="",
        sliding="all",
        keys=f"{LLAMA_KEYS} sliding_window partial_rotary_factor",
    ),
    "olmo2": Family(OLMO, {"rms_norm_eps": 1e-5}, traits="wide_qk_norm", keys=LLAMA_KEYS),
    "olmo3": Family(
        OLMO,
        {
            "rms_norm_eps": 1e-5,
            "sliding_window": 4096,
            "sliding_window_pattern": 4,
            "rope_theta": 5e5,
            "rope_local_base_freq": None,  # sliding layers have the same theta, but no scaling
        },
        sliding="pattern",
        traits="wide_qk_norm",
        keys=f"{LLAMA_KEYS} layer_types",
    ),
    "smollm3": Family(
        LLAMA,
        {"tie_word_embeddings": True, "rope_theta": 2e6, "max_position_embeddings": 32768, "no_rope_layer_interval": 4},
        sliding="unturned",
        keys=f"{_QWEN_KEYS} mlp_bias no_rope_layers sliding_window",
    ),
    "glm": Family(GLM, GLM_DEFAULTS, optional_bias="q k v", traits="interleaved", keys=LLAMA_KEYS),
    "glm4": Family(
        GLM | {"attn_post_norm": "post_self_attn_layernorm", "mlp_post_norm": "post_mlp_layernorm"},
        GLM_DEFAULTS,
        optional_bias="q k v",
        traits="interleaved",
        keys=LLAMA_KEYS,
    ),
    # The rest need layers/.
    "ministral3": Family(
        LLAMA,
        _MINISTRAL3,
        optional_bias="",
        sliding="all",
        keys=f"{_NEW_KEYS} sliding_window llama_4_scaling_beta",
        mixer="sharpening_attention",
    ),
    "qwen3_5_text": _QWEN3_5_DENSE,
    "qwen3_5_moe_text": replace(
        _QWEN3_5_DENSE,
        defaults=_QWEN3_5 | {"num_experts_per_tok": 8, "shared_expert_intermediate_size": 512},
        keys=f"{_QWEN3_5_KEYS} {_EXPERT_KEYS} moe_intermediate_size",
        sparse=Sparse("shared_expert", _QWEN_EXPERTS | _SHARED_EXPERT, apart="gate_proj up_proj down_proj"),
    ),
    "qwen3_moe": Family(
        LLAMA | QK_NORMS,
        {"sliding_window": 4096, "max_position_embeddings": 32768, "num_experts_per_tok": 8, "norm_topk_prob": False},
        sliding="switched",
        keys=f"{_QWEN_KEYS} {_EXPERT_KEYS} moe_intermediate_size decoder_sparse_step mlp_only_layers",
        sparse=Sparse("experts", _QWEN_EXPERTS, apart="gate_proj up_proj down_proj"),
    ),
    "mixtral": Family(
        LLAMA,
        {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_position_embeddings": 131072, "num_experts_per_tok": 2},
        optional_bias="",
        sliding="all",
        keys=f"{LLAMA_KEYS} {_EXPERT_KEYS} sliding_window router_jitter_noise",
        sparse=Sparse("experts", _MIXTRAL_EXPERTS, apart="w1 w3 w2"),
        in_memory=_STACKS | {"router": "mlp.gate"},
    ),
    "gemma4_text": Family(
        GEMMA | QK_NORMS | {"output_scale": "layer_scalar"},
        _GEMMA4,
        sliding="pattern",
        keys=_GEMMA4_KEYS,
        mixer="normed_values",
        sparse=Sparse("experts_beside_mlp", _GEMMA_EXPERTS),
        ends_in_full_attention=True,
        scales_embedding=True,
    ),
    "gpt_oss": Family(
        LLAMA | {"sinks": "self_attn.sinks"},
        _GPT_OSS,
        biased="router experts_up experts_down",
        sliding="pattern",
        keys=f"{LLAMA_KEYS} {_EXPERT_KEYS} layer_types experts_per_token initial_context_length",
        mixer="sinks",
        sparse=Sparse("clamped_experts", _NO_MLP | _STACKS | {"router": "mlp.router"}, transposed=True),
    ),
}
