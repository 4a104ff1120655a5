"""A hub config.json to the decoder's settings, by the family's record in family_table.py."""

from dataclasses import dataclass, field, replace
from typing import Any

from extras.weights import quantized, wrappers
from layers import layer_kinds
from layers.layer_kinds import Delta, Experts
from support import UserError
from support.models import config_keys, rotary
from support.models.family_table import DEFAULTS, FAMILIES, LLAMA_KEYS, Family, Sparse
from support.models.rotary import Rope, Settings

TOP = ("embed", "positions", "norm", "head")  # the modules outside the blocks
TOKEN_TABLES = ("embed", "head")  # those with a row for each token
MATRICES: tuple[str, ...] = ("qkv", "q", "k", "v", "out", "gate_up", "gate", "up", "down")  # of a block
MATRICES += ("delta_qkv", "delta_gate", "delta_strength", "delta_forget", "shared_gate", "router_proj")  # in layers/

# Other families' keys of config.json, and Llama's key for the same thing.
SYNONYMS = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_positions": "max_position_embeddings",
    "activation_function": "hidden_act",
    "hidden_activation": "hidden_act",
    "layer_norm_epsilon": "rms_norm_eps",
    "layer_norm_eps": "rms_norm_eps",
    "rotary_pct": "partial_rotary_factor",
    "rotary_emb_base": "rope_theta",
}
ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "relu": "relu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
# Keys that change the maths, and that the decoder does not implement.
REFUSED = ("add_cross_attention", "use_bidirectional_attention", "clip_qkv", "pruned_heads")
_OF_SMALL_GEMMAS = ("hidden_size_per_layer_input", "num_kv_shared_layers")


@dataclass(frozen=True)
class Layer:
    index: int
    window: int  # 0 is none
    scale: float  # of the attention scores
    softcap: float  # of the attention scores; 0 is none
    rope: Rope | None
    mixer: str = "attention"  # what mixes the tokens. This and the next name a class in layers/blocks.py
    feed_forward: str = "mlp"
    differences: dict[str, Any] = field(default_factory=dict, hash=False)  # fields of Config that it has its own of

    @property
    def has_sinks(self) -> bool:
        """Whether each query ends in one more feature, the score of attending to nothing. See layers/sinks.py."""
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
    in_memory: dict[str, str] = field(default_factory=dict)  # where transformers, and so peft, has other names
    carried: tuple[str, ...] = ()  # how the keys start of tensors that only pass into the export
    sharpening: tuple[float, int] = (0.0, 1)  # how much queries grow, and by which multiples of positions
    sparse: Sparse | None = None
    # Only the config `at` a layer has these.
    delta: Delta | None = None
    experts: Experts | None = None

    def at(self, layer: Layer) -> "Config":
        """As one layer sees it."""
        return replace(self, **layer.differences) if layer.differences else self


def text_config(raw: dict[str, Any]) -> dict[str, Any]:
    """Return the language model's part of a config.json."""
    return wrappers.text_config(raw)


def settings(raw: dict[str, Any]) -> Settings:
    """The language model's config.json under Llama's key names, with the family's defaults."""
    raw = wrappers.text_config(raw)
    kind = raw.get("model_type")
    if kind not in FAMILIES:
        known = ", ".join([*FAMILIES, *wrappers.WRAPPERS])
        raise UserError(f"The model type '{kind}' is not supported. These are: {known}.")
    quantized.refuse_unreadable(raw)
    for key in REFUSED:
        if raw.get(key) and raw[key] != "vision":  # then only an image's tokens see ahead
            raise UserError(f"config.json sets {key}, which is not supported.")
    own = _own_keys(FAMILIES[kind])
    config_keys.refuse_foreign_maths(raw, own)

    defaults = DEFAULTS | FAMILIES[kind].defaults
    given = dict(raw)
    if raw.get("rope_scaling"):  # the older key takes the newer one's place
        defaults.pop("rope_parameters", None)
    elif not raw.get("rope_parameters"):
        given.pop("rope_parameters", None)
    if kind.startswith("gemma"):  # transformers goes by hidden_activation there, whatever this key says
        given.pop("hidden_act", None)
    for key, value in raw.items():
        if key in SYNONYMS and key in own and value is not None:
            given[SYNONYMS[key]] = value

    given = defaults | given
    for key in _OF_SMALL_GEMMAS:
        if given.get(key):
            problem = f"This is the E2B or E4B kind of Gemma 4 ({key} is {given[key]}), which is not supported"
            raise UserError(f"{problem}. The larger kinds are, dense and with experts.")
    return given


def reads(raw: dict[str, Any], key: str) -> bool:
    """Whether a language model's family reads this key of config.json."""
    return key in _own_keys(FAMILIES[raw["model_type"]])


def _own_keys(family: Family) -> set[str]:
    if not family.keys:  # a family that someone has added, and that does not say
        return {*family.defaults, *SYNONYMS, *LLAMA_KEYS.split()}
    return {*family.defaults, *family.keys.split()}


def unknown_keys(raw: dict[str, Any]) -> list[str]:
    raw = wrappers.text_config(raw)
    own = _own_keys(FAMILIES[raw["model_type"]])
    return config_keys.unknown(raw, {*own, *REFUSED, "quantization_config"})


def describe(raw: dict[str, Any], length: int) -> Config:
    """`length` is the longest sequence to come. It fixes the RoPE scalings that would vary from batch to batch."""
    given = settings(raw)
    activation = given["hidden_act"]
    if activation not in ACTIVATIONS:
        raise UserError(f"The activation '{activation}' is not supported. These are: {', '.join(ACTIVATIONS)}.")
    family = FAMILIES[given["model_type"]]
    wrapper = wrappers.of(raw)
    if wrapper:
        family = replace(
            family,
            names=family.names | wrapper.stored,
            in_memory=family.in_memory | wrappers.IN_MEMORY,
            carried=family.carried + wrappers.OTHER_PARTS,
        )
    try:
        return _config_of(given, family, length)
    except KeyError as error:
        raise UserError(f"config.json lacks {error}.") from None


def _config_of(given: Settings, family: Family, length: int) -> Config:
    width = given["hidden_size"]
    heads = given["num_attention_heads"]
    head_size = given.get("head_dim") or width // heads
    indices = range(given["num_hidden_layers"])
    layers = [describe_layer(given, family, index, head_size, length) for index in indices]

    biased = family.biased.split()
    if given.get("attention_bias"):
        biased += family.optional_bias.split()
    if given.get("mlp_bias"):
        biased += ["gate", "up", "down"]

    scales_embedding = family.scales_embedding
    if scales_embedding is None:
        scales_embedding = family.norm == "gemma"
    rope_keys = given.get("rope_parameters") or {}
    sharpening = (rope_keys.get("llama_4_scaling_beta") or 0.0, rope_keys.get("original_max_position_embeddings") or 1)

    traits = family.traits.split()
    return Config(
        names=_present(family.names),
        biased=tuple(biased),
        layers=tuple(layers),
        vocab=given["vocab_size"],
        width=width,
        heads=heads,
        kv_heads=given.get("num_key_value_heads") or heads,
        head_size=head_size,
        mlp_width=given.get("shared_expert_intermediate_size") or given.get("intermediate_size") or 4 * width,
        positions=given["max_position_embeddings"],
        norm=family.norm,
        eps=given["rms_norm_eps"],
        activation=ACTIVATIONS[given["hidden_act"]],
        tied=bool(given.get("tie_word_embeddings")),
        parallel=bool(given.get("use_parallel_residual")),
        embed_scale=width**0.5 if scales_embedding else given.get("embedding_multiplier", 1.0),
        residual_scale=given.get("residual_multiplier", 1.0),
        logit_scale=1 / given.get("logits_scaling", 1.0),
        logit_softcap=given.get("final_logit_softcapping") or 0.0,
        init_std=given.get("initializer_range", 0.02),
        transposed="transposed" in traits,
        interleaved="interleaved" in traits,
        qkv_by_head="qkv_by_head" in traits,
        wide_qk_norm="wide_qk_norm" in traits,
        in_memory=family.in_memory,
        carried=family.carried,
        sharpening=sharpening,
        sparse=family.sparse,
    )


def _present(names: dict[str, str]) -> dict[str, str]:
    return {ours: theirs for ours, theirs in names.items() if theirs}


def describe_layer(given: Settings, family: Family, index: int, head_size: int, length: int) -> Layer:
    layer_type = _layer_type(given, family, index)
    if layer_type == "linear_attention":
        layer = Layer(index, 0, 1.0, 0.0, None, "delta_net", differences=layer_kinds.delta_layer(given))
        names = family.names | layer_kinds.DELTA_NAMES
    else:
        layer = _attention_layer(given, family, index, layer_type, head_size, length)
        names = family.names
        if layer_type == "full_attention" and given.get("attention_k_eq_v"):
            names = names | {"v": ""}

    own = {key: given[key] for key in (*_own_keys(family), "intermediate_size") if key in given}
    experts = layer_kinds.experts_in(own, index) if family.sparse else None
    if family.sparse and experts:
        differences = layer.differences | {"experts": experts}
        layer = replace(layer, feed_forward=family.sparse.feed_forward, differences=differences)
        names = names | family.sparse.names

    if names != family.names:
        layer = replace(layer, differences=layer.differences | {"names": _present(names)})
    return layer


def _attention_layer(given: Settings, family: Family, index: int, kind: str, head_size: int, length: int) -> Layer:
    differences = layer_kinds.own_heads(given, index, kind)
    head_size = differences.get("head_size", head_size)
    window = 0
    if kind == "sliding_attention":
        window = given.get("sliding_window") or 0

    scale = given.get("attention_multiplier") or given.get("query_pre_attn_scalar", head_size) ** -0.5
    if not given.get("scale_attn_weights", True):
        scale = 1.0
    if given.get("scale_attn_by_inverse_layer_idx"):
        scale /= index + 1

    rope = None
    if _has_rope(given, family, index):
        rope = rotary.make_rope(rotary.keys_of(given, kind), given, head_size, length)

    softcap = given.get("attn_logit_softcapping") or 0.0
    return Layer(index, window, scale, softcap, rope, family.mixer, differences=differences)


def _has_rope(given: Settings, family: Family, index: int) -> bool:
    if given.get("no_rope_layers"):
        return bool(_of_layer(given, "no_rope_layers", index))  # despite its name, it marks the layers that have RoPE
    if given.get("no_rope_layer_interval"):
        return (index + 1) % given["no_rope_layer_interval"] != 0
    return "positions" not in family.names  # a table of positions takes its place


def _of_layer(given: Settings, key: str, index: int) -> Any:
    if index >= len(given[key]):
        raise UserError(f"config.json has {given['num_hidden_layers']} layers, but only {index} in {key}.")
    return given[key][index]


def _layer_type(given: Settings, family: Family, index: int) -> str:
    """Newer configs list the layers' types. In older ones they follow from the family's rule."""
    has_delta_nets = "full_attention_interval" in family.defaults
    if family.ends_in_full_attention and index == given["num_hidden_layers"] - 1:
        return "full_attention"

    if given.get("layer_types"):
        layer_type = _of_layer(given, "layer_types", index)
        if layer_type not in ("full_attention", "linear_attention" if has_delta_nets else "sliding_attention"):
            raise UserError(f"config.json has the layer type '{layer_type}', which is not supported.")
        return layer_type
    if has_delta_nets and (index + 1) % given["full_attention_interval"]:
        return "linear_attention"

    if family.sliding == "upper":
        slides = given.get("use_sliding_window") and index >= given.get("max_window_layers", 28)
    elif family.sliding == "pattern":  # all but every n-th
        slides = (index + 1) % given.get("sliding_window_pattern", 1) != 0
    elif family.sliding == "switched":  # all or none
        slides = given.get("use_sliding_window")
    elif family.sliding == "unturned":  # those without RoPE
        slides = given.get("use_sliding_window") and not _has_rope(given, family, index)
    else:
        slides = family.sliding == "all"
    return "sliding_attention" if slides else "full_attention"
