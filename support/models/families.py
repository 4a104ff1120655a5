"""The model families, and how a config.json becomes the decoder's `Config` by its family's record."""

import json
import re
import zlib
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from support import UserError, extra
from support.models import rotary
from support.models.rotary import Rope, Settings

TOP = ("embed", "positions", "norm", "head")  # the modules outside the blocks
TOKEN_TABLES = ("embed", "head")  # those with a row for each token
MATRICES = ("qkv", "q", "k", "v", "out", "gate_up", "gate", "up", "down")  # of a block

ROPE_KEYS = "rope_theta rope_scaling rope_parameters original_max_position_embeddings"
LLAMA_KEYS = f"{ROPE_KEYS} head_dim num_key_value_heads"
_MATHS = """
    mixer rope window scale softcap heads kv_heads norm eps activation parallel interleaved embed_scale residual_scale
    logit_scale logit_softcap sharpening experts
"""  # the fields of Layer and of Config that no tensor's name or shape shows


@dataclass(frozen=True)
class Layer:
    index: int
    window: int  # 0 is none
    scale: float  # of the attention scores
    softcap: float  # of the attention scores; 0 is none
    rope: Rope | None
    mixer: str = "attention"  # what mixes the tokens. Any other mixer or feed-forward is a class in layers/blocks.py
    feed_forward: str = "mlp"
    differences: dict[str, Any] = field(default_factory=dict, hash=False)  # its own values for fields of Config

    @property
    def has_sinks(self) -> bool:
        """Return whether each query ends in one more feature, the score of attending to nothing."""
        return self.mixer == "sinks"


@dataclass(frozen=True)
class Config:
    """All that the decoder needs to know of a model."""

    names: dict[str, str]  # the modules that it has, and what checkpoints call them
    biased: tuple[str, ...]  # the matrices that have a bias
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
    tied: bool  # the head is the embedding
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
    can_share_prefixes: bool = True

    # Only layers/families.py and wrapper models set the rest.
    matrices: tuple[str, ...] = MATRICES  # the names that LoRA can adapt
    not_modules: tuple[str, ...] = ()  # the names that are plain tensors to peft
    in_memory: dict[str, str] = field(default_factory=dict)  # where transformers, and so peft, has other names
    carried: tuple[str, ...] = ()  # prefixes of the keys that are only copied into the export
    sharpening: tuple[float, int] = (0.0, 1)  # how much queries grow, and by which multiples of positions
    sparse: Any = None  # how files hold the experts
    delta: Any = None  # the sizes of a layer's delta net
    experts: Any = None  # the sizes of a layer's experts

    def at(self, layer: Layer) -> "Config":
        """Return the config as one layer sees it."""
        return replace(self, **layer.differences) if layer.differences else self

    def checksums(self) -> dict[str, int]:
        """Hash each setting that decides what the weights compute. How config.json spells it does not count."""
        found = {}
        for name in _MATHS.split():
            values = [(vars(self.at(layer)) | vars(layer))[name] for layer in self.layers]
            # The last digits of RoPE's frequencies differ between machines.
            text = json.dumps(values, default=vars)
            rounded = json.loads(text, parse_int=float, parse_float=lambda number: float(f"{float(number):.6g}"))
            found[f"the config's {name}"] = zlib.crc32(repr(rounded).encode())
        return found


@dataclass(frozen=True)
class Family:
    names: dict[str, str]  # the decoder's modules, and what checkpoints call them; one that is unnamed or "" is absent
    defaults: Settings = field(default_factory=dict)  # what transformers assumes for a missing key, beyond DEFAULTS
    keys: str = LLAMA_KEYS  # the keys of config.json that it reads, beside its defaults and SHARED_KEYS
    norm: str = "rms"  # rms, layer, or gemma: rms whose weight is stored less one
    biased: str = ""  # matrices that always have a bias
    optional_bias: str = "q k v out"  # matrices that have one under `attention_bias`
    sliding: str = "none"  # layers that have a window: none, all, upper, pattern, switched or unturned
    traits: str = ""  # which of Config's transposed, interleaved, qkv_by_head and wide_qk_norm are true
    scales_embedding: bool = False  # by the root of the width
    synonyms: dict[str, str] = field(default_factory=dict)  # Llama's key for each that this family calls otherwise

    def reads(self, key: str) -> bool:
        return key in self.defaults or key in self.keys.split()

    def config(self, given: Settings) -> Config:
        biased = self.biased.split()
        if given.get("attention_bias"):
            biased += self.optional_bias.split()
        if given.get("mlp_bias"):
            biased += ["gate", "up", "down"]

        width = given["hidden_size"]
        traits: dict[str, Any] = dict.fromkeys(self.traits.split(), True)
        return Config(
            names={ours: theirs for ours, theirs in self.names.items() if theirs},
            biased=tuple(biased),
            layers=tuple(self.layer(given, index) for index in range(given["num_hidden_layers"])),
            vocab=given["vocab_size"],
            width=width,
            heads=given["num_attention_heads"],
            kv_heads=given.get("num_key_value_heads") or given["num_attention_heads"],
            head_size=_head_size(given),
            mlp_width=given.get("intermediate_size") or 4 * width,
            positions=given["max_position_embeddings"],
            norm=self.norm,
            eps=given["rms_norm_eps"],
            activation=ACTIVATIONS[given["hidden_act"]],
            tied=bool(given.get("tie_word_embeddings")),
            parallel=bool(given.get("use_parallel_residual")),
            embed_scale=width**0.5 if self.scales_embedding else given.get("embedding_multiplier", 1.0),
            residual_scale=given.get("residual_multiplier", 1.0),
            logit_scale=1 / given.get("logits_scaling", 1.0),
            logit_softcap=given.get("final_logit_softcapping") or 0.0,
            init_std=given.get("initializer_range", 0.02),
            **traits,
        )

    def layer(self, given: Settings, index: int) -> Layer:
        kind = self.layer_type(given, index)
        if kind not in ("full_attention", "sliding_attention"):
            raise UserError(f"config.json has the layer type '{kind}', which is not supported.")
        window = given.get("sliding_window") if kind == "sliding_attention" else 0

        head_size = _head_size(given)
        scale = given.get("attention_multiplier") or given.get("query_pre_attn_scalar", head_size) ** -0.5
        if not given.get("scale_attn_weights", True):
            scale = 1.0
        if given.get("scale_attn_by_inverse_layer_idx"):
            scale /= index + 1

        rope = rotary.make_rope(given, kind, head_size) if self.has_rope(given, index) else None
        return Layer(index, window or 0, scale, given.get("attn_logit_softcapping") or 0.0, rope)

    def has_rope(self, given: Settings, index: int) -> bool:
        if given.get("no_rope_layers"):  # despite its name, it marks the layers that have RoPE
            return bool(_of_layer(given, "no_rope_layers", index))
        if given.get("no_rope_layer_interval"):
            return (index + 1) % given["no_rope_layer_interval"] != 0
        return "positions" not in self.names  # a table of positions takes its place

    def layer_type(self, given: Settings, index: int) -> str:
        """Newer configs list the layers' types. In older ones they follow from the family's rule."""
        if given.get("layer_types"):
            return _of_layer(given, "layer_types", index)
        if self.sliding == "upper":
            slides = given.get("use_sliding_window") and index >= given.get("max_window_layers", 28)
        elif self.sliding == "pattern":  # all but every n-th
            slides = (index + 1) % given.get("sliding_window_pattern", 1) != 0
        elif self.sliding == "switched":  # all or none
            slides = given.get("use_sliding_window")
        elif self.sliding == "unturned":  # those without RoPE
            slides = given.get("use_sliding_window") and not self.has_rope(given, index)
        else:
            slides = self.sliding == "all"
        return "sliding_attention" if slides else "full_attention"


def _head_size(given: Settings) -> int:
    return given.get("head_dim") or given["hidden_size"] // given["num_attention_heads"]


def _of_layer(given: Settings, key: str, index: int) -> Any:
    if index >= len(given[key]):
        raise UserError(f"config.json has {given['num_hidden_layers']} layers, but only {index} in {key}.")
    return given[key][index]


# What checkpoints call the modules

LLAMA = {"embed": "model.embed_tokens", "blocks": "model.layers", "norm": "model.norm", "head": "lm_head"} | {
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
OLMO = LLAMA | QK_NORMS | POST_NORMS | {"attn_norm": "", "mlp_norm": ""}
GLM = LLAMA | {"gate": "", "up": "", "gate_up": "mlp.gate_up_proj"}

# The families, by config.json's model_type

DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 2048}
QWEN_KEYS = f"{LLAMA_KEYS} layer_types use_sliding_window max_window_layers"

_glm = partial(Family, optional_bias="q k v", traits="interleaved")
_GLM = {"head_dim": 128, "rms_norm_eps": 1.5625e-7, "attention_bias": True, "partial_rotary_factor": 0.5}

_GEMMA_KEYS = f"{LLAMA_KEYS} layer_types hidden_activation attn_logit_softcapping final_logit_softcapping"
_gemma = partial(Family, keys=_GEMMA_KEYS, norm="gemma", sliding="pattern", scales_embedding=True)
_GEMMA = {"hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True}
_GEMMA |= {"head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 4096}
_GEMMA2 = _GEMMA | {"sliding_window_pattern": 2, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_GEMMA3 = _GEMMA | {"sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4}
_GEMMA3 |= {"num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 131072}

_WINDOW = {"sliding_window": 4096}
_OLMO3 = _WINDOW | {"rms_norm_eps": 1e-5, "sliding_window_pattern": 4, "rope_theta": 5e5, "rope_local_base_freq": None}

FAMILIES = {
    "llama": Family(LLAMA, keys=f"{LLAMA_KEYS} mlp_bias"),
    "mistral": Family(LLAMA, _WINDOW, f"{LLAMA_KEYS} layer_types", optional_bias="", sliding="all"),
    "qwen2": Family(LLAMA, _WINDOW, QWEN_KEYS, biased="q k v", optional_bias="", sliding="upper"),
    "qwen3": Family(LLAMA | QK_NORMS, _WINDOW | {"head_dim": 128}, QWEN_KEYS, sliding="upper"),
    "gemma2": _gemma(GEMMA, _GEMMA2),
    "gemma3_text": _gemma(GEMMA | QK_NORMS, _GEMMA3),
    "olmo2": Family(OLMO, {"rms_norm_eps": 1e-5}, traits="wide_qk_norm"),
    "olmo3": Family(OLMO, _OLMO3, f"{LLAMA_KEYS} layer_types", sliding="pattern", traits="wide_qk_norm"),
    "glm": _glm(GLM, _GLM),
    "glm4": _glm(GLM | {"attn_post_norm": "post_self_attn_layernorm", "mlp_post_norm": "post_mlp_layernorm"}, _GLM),
    "granite": Family(
        LLAMA,
        {"attention_multiplier": 1.0},
        f"{LLAMA_KEYS} mlp_bias embedding_multiplier residual_multiplier logits_scaling",
    ),
    "phi3": Family(
        GLM | {"q": "", "k": "", "v": "", "qkv": "self_attn.qkv_proj"},
        {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096},
        f"{LLAMA_KEYS} sliding_window partial_rotary_factor",
        optional_bias="",
        sliding="all",
    ),
    "smollm3": Family(
        LLAMA,
        {"tie_word_embeddings": True, "rope_theta": 2e6, "max_position_embeddings": 32768, "no_rope_layer_interval": 4},
        f"{QWEN_KEYS} mlp_bias no_rope_layers sliding_window",
        sliding="unturned",
    ),
}
# The records of these are in other modules.
_SPECIAL = ("ministral3", "mixtral", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text", "gemma4_text", "gpt_oss")
IN_LAYERS = dict.fromkeys(["gpt2", "gptj", "gpt_neox"], "layers.gpt") | dict.fromkeys(_SPECIAL, "layers.families")
# These also see or hear, and have a language model inside.
WRAPPERS = ("gemma3", "gemma4", "mistral3", "qwen3_5", "qwen3_5_moe")
wrappers = partial(extra, "extras.weights.wrappers", "A checkpoint that holds more than a language model")

# The keys of config.json

SHARED_KEYS = """
    model_type vocab_size hidden_size num_hidden_layers num_attention_heads intermediate_size max_position_embeddings
    hidden_act rms_norm_eps tie_word_embeddings initializer_range attention_bias quantization_config
"""
ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu", "relu": "relu"}
ACTIVATIONS |= dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "gelu_tanh")

# Bookkeeping, defaults for sampling, other tasks' heads, and choices of kernel. A dropout is reported by itself.
_HARMLESS_PATTERN = re.compile(r"_.*|(summary|output)_.*|.*(_token_id|dropout|pdrop)")
_HARMLESS = """
    architectures auto_map dtype torch_dtype transformers_version transformers.js_config tokenizer_class name_or_path
    use_cache cache_implementation attn_implementation gradient_checkpointing pretraining_tp reorder_and_upcast_attn
    return_dict torchscript use_bfloat16 tf_legacy_loss tie_encoder_decoder is_decoder chunk_size_feed_forward
    id2label label2id num_labels problem_type finetuning_task task_specific_params prefix n_ctx is_llama_config
    unsloth_version unsloth_fixed max_length min_length max_sequence_length do_sample early_stopping num_beams
    num_beam_groups diversity_penalty temperature top_k top_p typical_p repetition_penalty length_penalty
    no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids num_return_sequences return_dict_in_generate
    remove_invalid_values exponential_decay_length_penalty suppress_tokens begin_suppress_tokens
"""

# Keys that change the maths in some architecture, and the values, beside null, at which they do nothing. A config that
# sets one which its family does not read may be of another architecture, under a borrowed model_type.
_OFF_AT_ZERO = """
    n_routed_experts n_shared_experts moe_intermediate_size enable_moe_block no_rope_layer_interval kv_lora_rank
    q_lora_rank use_qk_norm qk_norm qk_layernorm attention_chunk_size attn_temperature_tuning attn_output_gate
    alibi use_alibi parallel_attn use_parallel_residual apply_residual_connection_post_layernorm norm_head
    swiglu_limit scale_depth num_kv_shared_layers hidden_size_per_layer_input is_encoder_decoder lm_head_bias
    mlp_bias rope_interleaved use_mrope mrope_section llama_4_scaling llama_4_scaling_beta rotary_dim
    rope_local_base_freq use_sliding_window sliding_window_pattern attention_multiplier query_pre_attn_scalar
    attn_logit_softcapping final_logit_softcapping scale_attn_by_inverse_layer_idx add_cross_attention clip_qkv
    rope_scaling rope_parameters head_dim num_key_value_heads global_head_dim attention_k_eq_v decoder_sparse_step
    shared_expert_intermediate_size top_k_experts full_attention_interval swiglu_alpha transformers_weights
"""
_OFF_AT_ONE = """
    embedding_multiplier residual_multiplier logits_scaling logit_scale scale_emb partial_rotary_factor rotary_pct
    rope_ratio interpolate_factor full_attn_mod no_rope_layers scale_attn_weights is_causal rotary
"""
_OFF_AT: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_OFF_AT_ZERO.split(), (0,)),  # which equals False too
    **dict.fromkeys(_OFF_AT_ONE.split(), (1,)),
    **dict.fromkeys(["num_local_experts", "num_experts", "num_experts_per_tok"], (0, 1)),
    **dict.fromkeys(["per_layer_config", "pruned_heads"], ({},)),
    "use_bidirectional_attention": (False, "vision"),  # only an image's tokens see ahead
    "layer_types": ("full_attention",),
    "rope_theta": (1e4,),
}


# Reading config.json


def describe(raw: Settings, length: int) -> Config:
    """Return the decoder's config. `length` is the longest sequence to be trained on."""
    text = text_config(raw)
    _refuse_foreign_maths(text)
    _refuse_own_code(raw)
    given = settings(text)
    if given["hidden_act"] not in ACTIVATIONS:
        known = ", ".join(ACTIVATIONS)
        raise UserError(f"The activation '{given['hidden_act']}' is not supported. These are: {known}.")
    try:
        config = family_of(text).config(given)
    except KeyError as error:
        raise UserError(f"config.json lacks {error}.") from None

    # Where RoPE depends on a sequence's length, the same prefix has other keys in a longer sequence.
    limits = [layer.rope.beyond.limit for layer in config.layers if layer.rope and layer.rope.beyond]
    config = replace(config, can_share_prefixes=all(length <= limit for limit in limits))
    return wrappers().wrap(config, raw) if is_wrapper(raw) else config


def is_wrapper(raw: Settings) -> bool:
    return raw.get("model_type") in WRAPPERS


def text_config(raw: Settings) -> Settings:
    """Return the language model's part of a config.json. The functions below take that part."""
    return wrappers().text_config(raw) if is_wrapper(raw) else raw


def family_of(text: Settings) -> Family:
    kind = str(text.get("model_type"))
    if kind in IN_LAYERS:
        return extra(IN_LAYERS[kind], f"The model type {kind}").FAMILIES[kind]
    if kind not in FAMILIES:
        known = ", ".join([*FAMILIES, *IN_LAYERS, *WRAPPERS])
        raise UserError(f"The model type '{kind}' is not supported. These are: {known}.")
    return FAMILIES[kind]


def settings(text: Settings) -> Settings:
    """Return the config under Llama's key names, with the family's defaults filled in."""
    family = family_of(text)
    defaults = DEFAULTS | family.defaults
    given = dict(text)
    if text.get("rope_scaling"):  # the older key takes the newer one's place
        defaults.pop("rope_parameters", None)
    elif not text.get("rope_parameters"):
        given.pop("rope_parameters", None)
    if family.reads("hidden_activation"):  # transformers goes by that key alone
        given["hidden_act"] = text.get("hidden_activation") or defaults["hidden_act"]
    for key, value in text.items():
        if key in family.synonyms and family.reads(key) and value is not None:
            given[family.synonyms[key]] = value
    return defaults | given


def _refuse_own_code(raw: Settings) -> None:
    """A model that brings its own code may compute anything, whatever its model_type and its class are called."""
    for key in ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModel", "AutoConfig"):
        code = (raw.get("auto_map") or {}).get(key)
        # Phi-3 and Phi-4 still list the code that they came with, and that transformers has taken in since.
        is_phi = raw.get("model_type") == "phi3" and re.search(r"\b(modeling|configuration)_phi3\.Phi3", str(code))
        if code and not is_phi:
            problem = f"config.json's auto_map names the model's own code, {code}, which plaintune cannot run"
            advice = f"If that is just a plain {raw.get('model_type')}, remove auto_map from a copy of the folder."
            raise UserError(f"{problem}. {advice}")


def _refuse_foreign_maths(text: Settings) -> None:
    family = family_of(text)
    given = list(text.items())
    for group in ("rope_scaling", "rope_parameters"):
        if isinstance(text.get(group), dict):
            given += text[group].items()

    for key, value in given:
        if key not in _OFF_AT or family.reads(key) or value is None:
            continue
        values = value if isinstance(value, list) else [value]
        if any(one not in _OFF_AT[key] for one in values):
            problem = f"config.json sets {key} to {value!r:.60}, which is not implemented for {text['model_type']}"
            raise UserError(f"{problem}. If the model does not really use it, remove it from a copy of the folder.")


def unknown_keys(text: Settings) -> list[str]:
    """Return the keys that are set, and that are neither read nor known to do nothing."""
    family = family_of(text)
    known = {*SHARED_KEYS.split(), *_HARMLESS.split(), *_OFF_AT}
    given = [key for key, value in text.items() if value is not None and key not in known]
    return [key for key in given if not family.reads(key) and not _HARMLESS_PATTERN.fullmatch(key)]
