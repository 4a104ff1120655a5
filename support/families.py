"""A hub config.json to the decoder's settings and the checkpoint's weight names: a table of what differs."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from support import UserError


@dataclass(frozen=True)
class Family:
    names: dict[str, str]  # the decoder's modules, and what checkpoints call them; a module not named is absent
    defaults: dict[str, Any] = field(default_factory=dict)  # of config.json keys, beyond DEFAULTS
    norm: str = "rms"  # rms, layer, or gemma: rms whose weight is stored less one
    biased: str = ""  # matrices that always have a bias
    optional_bias: str = "q k v out"  # matrices that have one under `attention_bias`
    sliding: str = "none"  # layers that have a window: none, all, upper, or pattern (all but every n-th)
    traits: str = ""  # the booleans of Config that are true


LLAMA = {
    "embed": "model.embed_tokens", "blocks": "model.layers", "norm": "model.norm", "head": "lm_head",
    "attn_norm": "input_layernorm", "q": "self_attn.q_proj", "k": "self_attn.k_proj", "v": "self_attn.v_proj",
    "out": "self_attn.o_proj", "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj", "up": "mlp.up_proj", "down": "mlp.down_proj",
}  # fmt: skip
QK_NORMS = {"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}
POST_NORMS = {"attn_post_norm": "post_attention_layernorm", "mlp_post_norm": "post_feedforward_layernorm"}
GEMMA = LLAMA | POST_NORMS | {"mlp_norm": "pre_feedforward_layernorm"}
GLM = LLAMA | {"gate": "", "up": "", "gate_up": "mlp.gate_up_proj"}
GPT = {"embed": "transformer.wte", "blocks": "transformer.h", "norm": "transformer.ln_f", "head": "lm_head"}
GPT2 = GPT | {
    "positions": "transformer.wpe", "attn_norm": "ln_1", "qkv": "attn.c_attn", "out": "attn.c_proj",
    "mlp_norm": "ln_2", "up": "mlp.c_fc", "down": "mlp.c_proj",
}  # fmt: skip
GPTJ = GPT | {
    "attn_norm": "ln_1", "q": "attn.q_proj", "k": "attn.k_proj", "v": "attn.v_proj", "out": "attn.out_proj",
    "up": "mlp.fc_in", "down": "mlp.fc_out",
}  # fmt: skip
NEOX = {
    "embed": "gpt_neox.embed_in", "blocks": "gpt_neox.layers", "norm": "gpt_neox.final_layer_norm", "head": "embed_out",
    "attn_norm": "input_layernorm", "qkv": "attention.query_key_value", "out": "attention.dense",
    "mlp_norm": "post_attention_layernorm", "up": "mlp.dense_h_to_4h", "down": "mlp.dense_4h_to_h",
}  # fmt: skip
DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 2048}
GPT_DEFAULTS = {"hidden_act": "gelu_new", "rms_norm_eps": 1e-5}
GLM_DEFAULTS = {"head_dim": 128, "rms_norm_eps": 1.5625e-7, "attention_bias": True, "partial_rotary_factor": 0.5}
GEMMA_DEFAULTS = {
    "hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True, "head_dim": 256, "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}  # fmt: skip
GEMMA2 = GEMMA_DEFAULTS | {"sliding_window_pattern": 2, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
GEMMA3 = GEMMA_DEFAULTS | {"sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4}
FAMILIES = {
    "gpt2": Family(GPT2, GPT_DEFAULTS | {"tie_word_embeddings": True}, "layer", "qkv out up down", traits="transposed"),
    "gptj": Family(GPTJ, GPT_DEFAULTS | {"rotary_dim": 64, "use_parallel_residual": True}, "layer", "up down head",
                   traits="interleaved"),
    "gpt_neox": Family(NEOX, {"hidden_act": "gelu", "rms_norm_eps": 1e-5, "attention_bias": True,
                              "partial_rotary_factor": 0.25, "use_parallel_residual": True},
                       "layer", "up down", "qkv out", traits="qkv_by_head"),
    "llama": Family(LLAMA),
    "mistral": Family(LLAMA, {"sliding_window": 4096}, optional_bias="", sliding="all"),
    "qwen2": Family(LLAMA, {"sliding_window": 4096}, biased="q k v", optional_bias="", sliding="upper"),
    "qwen3": Family(LLAMA | QK_NORMS, {"sliding_window": 4096, "head_dim": 128}, sliding="upper"),
    "granite": Family(LLAMA, {"attention_multiplier": 1.0}),
    "gemma2": Family(GEMMA, GEMMA2, "gemma", sliding="pattern"),
    "gemma3_text": Family(GEMMA | QK_NORMS, GEMMA3, "gemma", sliding="pattern"),
    "phi3": Family(GLM | {"q": "", "k": "", "v": "", "qkv": "self_attn.qkv_proj"},
                   {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}, optional_bias="", sliding="all"),
    "olmo2": Family(LLAMA | QK_NORMS | POST_NORMS | {"attn_norm": "", "mlp_norm": ""}, {"rms_norm_eps": 1e-5},
                    traits="wide_qk_norm"),
    "glm": Family(GLM, GLM_DEFAULTS, optional_bias="q k v", traits="interleaved"),
    "glm4": Family(GLM | {"attn_post_norm": "post_self_attn_layernorm", "mlp_post_norm": "post_mlp_layernorm"},
                   GLM_DEFAULTS, optional_bias="q k v", traits="interleaved"),
}  # fmt: skip
SYNONYMS = {
    "n_embd": "hidden_size", "n_layer": "num_hidden_layers", "n_head": "num_attention_heads",
    "n_inner": "intermediate_size", "n_positions": "max_position_embeddings", "activation_function": "hidden_act",
    "hidden_activation": "hidden_act", "layer_norm_epsilon": "rms_norm_eps", "layer_norm_eps": "rms_norm_eps",
    "rotary_pct": "partial_rotary_factor", "rotary_emb_base": "rope_theta",
}  # fmt: skip
ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu", "relu": "relu"}
ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")
REFUSED = ("quantization_config", "add_cross_attention", "use_bidirectional_attention", "clip_qkv", "pruned_heads")


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    scale: float


@dataclass(frozen=True)
class Layer:
    index: int
    window: int  # 0 is none
    scale: float  # of the attention scores
    softcap: float  # of the attention scores; 0 is none
    rope: Rope | None


@dataclass(frozen=True)
class Config:
    names: dict[str, str]
    biased: tuple[str, ...]
    layers: tuple[Layer, ...]
    vocab: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    positions: int
    norm: str
    eps: float
    activation: str
    tied: bool
    parallel: bool  # attention and the MLP read the same input
    embed_scale: float
    residual_scale: float
    logit_scale: float
    logit_softcap: float
    init_std: float
    transposed: bool = False  # matrices are stored (inputs, outputs)
    interleaved: bool = False  # RoPE turns neighbours, not halves
    qkv_by_head: bool = False  # the fused matrix holds q, k, v of head 0, then of head 1
    wide_qk_norm: bool = False  # q and k are normalised over all heads at once


def settings(raw: dict[str, Any]) -> dict[str, Any]:
    """config.json under Llama's key names, with the family's defaults."""
    kind = raw.get("model_type")
    if kind not in FAMILIES:
        raise UserError(f"The model type '{kind}' is not supported. These are: {', '.join(FAMILIES)}.")
    for key in REFUSED:
        if raw.get(key):
            raise UserError(f"config.json sets {key}, which is not supported. Use a plain, unquantized checkpoint.")
    given = {key: value for key, value in raw.items() if not (key == "hidden_act" and kind.startswith("gemma"))}
    renamed = {SYNONYMS[key]: value for key, value in given.items() if key in SYNONYMS and value is not None}
    return DEFAULTS | FAMILIES[kind].defaults | given | renamed


def describe(raw: dict[str, Any], length: int) -> Config:
    """`length` is the longest sequence to come. It fixes the RoPE scalings that would vary from batch to batch."""
    c, family = settings(raw), FAMILIES[raw["model_type"]]
    if c["hidden_act"] not in ACTIVATIONS:
        raise UserError(f"The activation '{c['hidden_act']}' is not supported. These are: {', '.join(ACTIVATIONS)}.")
    biased = family.biased.split() + (family.optional_bias.split() if c.get("attention_bias") else [])
    try:
        width, heads = c["hidden_size"], c["num_attention_heads"]
        size = c.get("head_dim") or width // heads
        return Config(
            names={ours: theirs for ours, theirs in family.names.items() if theirs},
            biased=(*biased, *(["gate", "up", "down"] if c.get("mlp_bias") else [])),
            layers=tuple(layer(c, family, index, size, length) for index in range(c["num_hidden_layers"])),
            vocab=c["vocab_size"], width=width, heads=heads, kv_heads=c.get("num_key_value_heads") or heads,
            head_size=size, mlp_width=c.get("intermediate_size") or 4 * width, positions=c["max_position_embeddings"],
            norm=family.norm, eps=c["rms_norm_eps"], activation=ACTIVATIONS[c["hidden_act"]],
            tied=bool(c.get("tie_word_embeddings")), parallel=bool(c.get("use_parallel_residual")),
            embed_scale=width**0.5 if family.norm == "gemma" else c.get("embedding_multiplier", 1.0),
            residual_scale=c.get("residual_multiplier", 1.0), logit_scale=1 / c.get("logits_scaling", 1.0),
            logit_softcap=c.get("final_logit_softcapping") or 0.0, init_std=c.get("initializer_range", 0.02),
            **dict.fromkeys(family.traits.split(), True),
        )  # fmt: skip
    except KeyError as error:
        raise UserError(f"config.json lacks {error}.") from None


def layer(c: dict[str, Any], family: Family, index: int, size: int, length: int) -> Layer:
    slides = {
        "none": False,
        "all": True,
        "upper": c.get("use_sliding_window") and index >= c.get("max_window_layers", 28),
        "pattern": (index + 1) % c.get("sliding_window_pattern", 1) != 0,
    }[family.sliding]
    kind = c["layer_types"][index] if c.get("layer_types") else "sliding_attention" if slides else "full_attention"
    if kind not in ("sliding_attention", "full_attention"):
        raise UserError(f"config.json has the layer type '{kind}', which is not supported.")
    scale = c.get("attention_multiplier") or c.get("query_pre_attn_scalar", size) ** -0.5
    scale = scale if c.get("scale_attn_weights", True) else 1.0
    return Layer(
        index=index,
        window=(c.get("sliding_window") or 0) if kind == "sliding_attention" else 0,
        scale=scale / (index + 1) if c.get("scale_attn_by_inverse_layer_idx") else scale,
        softcap=c.get("attn_logit_softcapping") or 0.0,
        rope=None if "positions" in family.names else rope(rope_settings(c, kind), c, size, length),
    )


def rope_settings(c: dict[str, Any], layer_type: str = "full_attention") -> dict[str, Any]:
    """One layer's RoPE keys, from the old layout (rope_theta, rope_scaling) or the new one (rope_parameters)."""
    local = layer_type == "sliding_attention" and "rope_local_base_freq" in c
    new = c.get("rope_parameters") or {}
    found = {"rope_theta": c["rope_local_base_freq" if local else "rope_theta"]}
    found |= {"partial_rotary_factor": c.get("partial_rotary_factor") or 1.0} | new.get(layer_type, new)
    old = {} if local else c.get("rope_scaling") or {}
    found |= old | {"rope_type": old.get("rope_type") or old.get("type") or found.get("rope_type", "default")}
    if c["model_type"] == "phi3" and found["rope_type"] in ("su", "yarn"):
        found["rope_type"] = "longrope"
    return {key: value for key, value in found.items() if value is not None}


def rope(r: dict[str, Any], c: dict[str, Any], size: int, length: int) -> Rope:
    kind, theta, longest = r["rope_type"], r["rope_theta"], c["max_position_embeddings"]
    original = c.get("original_max_position_embeddings") or r.get("original_max_position_embeddings", longest)
    factor, dims = r.get("factor", longest / original), c.get("rotary_dim") or int(size * r["partial_rotary_factor"])
    if kind == "dynamic":
        theta *= (factor * max(length, longest) / longest - factor + 1) ** (dims / (dims - 2))
    frequencies, scale = theta ** -(np.arange(0, dims, 2) / dims), 1.0
    if kind == "linear":
        frequencies /= factor
    elif kind == "llama3":  # slow waves are stretched, fast ones kept, and those between are blended
        turns = original * frequencies / (2 * math.pi)
        kept = np.clip((turns - r["low_freq_factor"]) / (r["high_freq_factor"] - r["low_freq_factor"]), 0, 1)
        frequencies *= kept + (1 - kept) / factor
    elif kind == "yarn":  # the same, blended by index
        bounds = np.array([r.get("beta_fast", 32), r.get("beta_slow", 1)])
        low, high = dims * np.log(original / (2 * math.pi * bounds)) / (2 * math.log(theta))
        low, high = (math.floor(low), math.ceil(high)) if r.get("truncate", True) else (low, high)
        low, high = max(low, 0), min(high, dims - 1)
        stretched = np.clip((np.arange(dims // 2) - low) / (high - low or 0.001), 0, 1)
        frequencies *= 1 - stretched + stretched / factor
        over, under = (r["mscale"], r["mscale_all_dim"]) if r.get("mscale") and r.get("mscale_all_dim") else (1, 0)
        growth = 0.1 * math.log(max(factor, 1))
        scale = r.get("attention_factor", (over * growth + 1) / (under * growth + 1))
    elif kind == "longrope":
        frequencies /= r["long_factor" if length > original else "short_factor"]
        scale = r.get("attention_factor", math.sqrt(1 + math.log(max(factor, 1)) / math.log(original)))
    elif kind not in ("default", "dynamic"):
        raise UserError(f"The RoPE type '{kind}' is not supported. These are: linear, dynamic, llama3, yarn, longrope.")
    return Rope(tuple(frequencies.tolist()), scale)


def with_old_rope_keys(raw: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 ignores `rope_parameters` without a word, so an export says the same in the old keys too."""
    if not raw.get("rope_parameters"):
        return raw
    scaling = rope_settings(settings(raw))
    old = {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor")}
    if raw["model_type"] == "gpt_neox":
        old |= {"rotary_emb_base": old["rope_theta"], "rotary_pct": old["partial_rotary_factor"]}
    if "sliding_attention" in raw["rope_parameters"]:
        old["rope_local_base_freq"] = rope_settings(settings(raw), "sliding_attention")["rope_theta"]
    return raw | old | ({} if scaling["rope_type"] == "default" else {"rope_scaling": scaling})


def stored_name(config: Config, name: str) -> str:
    """blocks.3.q.weight is model.layers.3.self_attn.q_proj.weight in Llama's checkpoints."""
    return ".".join(config.names.get(part, part) for part in name.split("."))
