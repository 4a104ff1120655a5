"""The families whose layers are not plain attention and an MLP. support/models/families.py has the others."""

from dataclasses import dataclass, field, replace
from typing import Any

from layers import delta_net, experts
from layers.stacked import Sparse
from support import UserError
from support.models.families import GEMMA, LLAMA, LLAMA_KEYS, MATRICES, QK_NORMS, QWEN_KEYS, Config, Family, Layer
from support.models.rotary import Settings
from support.models.tensor_names import STACKS

_MATRICES = (*MATRICES, *STACKS, *delta_net.MATRICES, "shared_gate", "router_proj")
_NOT_MODULES = (*STACKS, *delta_net.TENSORS, "sinks", "output_scale", "router_input_scale", "router_output_scale")


@dataclass(frozen=True)
class Special(Family):
    mixer: str = "attention"  # a class in blocks.py
    sparse: Sparse | None = None
    in_memory: dict[str, str] = field(default_factory=dict)  # where transformers renames a module as it loads

    def config(self, given: Settings) -> Config:
        config = super().config(given)
        rope = given.get("rope_parameters") or {}
        return replace(
            config,
            mlp_width=given.get("shared_expert_intermediate_size") or config.mlp_width,
            matrices=_MATRICES,
            not_modules=_NOT_MODULES,
            in_memory=self.in_memory,
            sharpening=(rope.get("llama_4_scaling_beta") or 0.0, rope.get("original_max_position_embeddings") or 1),
            sparse=self.sparse,
        )

    def layer(self, given: Settings, index: int) -> Layer:
        layer = self.dense_layer(given, index)
        own = {key: value for key, value in given.items() if self.reads(key) or key == "intermediate_size"}
        sizes = experts.sizes_in(own, index) if self.sparse else None
        if self.sparse and sizes:
            layer = replace(layer, feed_forward=self.sparse.feed_forward)
            return self.changed(layer, self.sparse.names, experts=sizes)
        return layer

    def dense_layer(self, given: Settings, index: int) -> Layer:
        """Return the layer as it would be without experts."""
        return replace(super().layer(given, index), mixer=self.mixer)

    def changed(self, layer: Layer, names: dict[str, str], **differences: Any) -> Layer:
        """Return the layer with other modules, and with its own values for fields of Config."""
        names = layer.differences.get("names", self.names) | names
        present = {ours: theirs for ours, theirs in names.items() if theirs}
        return replace(layer, differences=layer.differences | differences | {"names": present})


class Qwen35(Special):
    """Most of its layers are delta nets, and its files hold a small model that drafts tokens."""

    def config(self, given: Settings) -> Config:
        return replace(super().config(given), carried=("mtp.",))

    def layer_type(self, given: Settings, index: int) -> str:
        if not given.get("layer_types") and (index + 1) % given["full_attention_interval"]:
            return "linear_attention"
        kind = super().layer_type(given, index)
        if kind == "sliding_attention":
            raise UserError(f"config.json has the layer type '{kind}', which is not supported.")
        return kind

    def dense_layer(self, given: Settings, index: int) -> Layer:
        if self.layer_type(given, index) != "linear_attention":
            return super().dense_layer(given, index)
        delta = delta_net.sizes_in(given)
        heads = {"heads": delta.value_heads, "head_size": delta.value_size, "kv_heads": 0}  # it has no KV cache
        layer = Layer(index, 0, 1.0, 0.0, None, "delta_net")
        return self.changed(layer, delta_net.NAMES, delta=delta, biased=(), **heads)


class Gemma4(Special):
    """Its full-attention layers have larger heads, and may have fewer for keys and no matrix for values."""

    def config(self, given: Settings) -> Config:
        for key in ("hidden_size_per_layer_input", "num_kv_shared_layers"):
            if given.get(key):
                problem = f"This is the E2B or E4B kind of Gemma 4 ({key} is {given[key]}), which is not supported"
                raise UserError(f"{problem}. The larger kinds are, dense and with experts.")
        return super().config(given)

    def layer_type(self, given: Settings, index: int) -> str:
        is_last = index == given["num_hidden_layers"] - 1  # transformers overrules config.json there
        return "full_attention" if is_last else super().layer_type(given, index)

    def dense_layer(self, given: Settings, index: int) -> Layer:
        is_full = self.layer_type(given, index) == "full_attention"
        keys_are_values = is_full and given.get("attention_k_eq_v")

        own: Settings = {}
        if given.get("per_layer_config") is not None:  # newer configs list each layer
            own = {int(key): value for key, value in given["per_layer_config"].items()}.get(index, {})
        elif is_full:
            own["head_dim"] = given.get("global_head_dim")
            own["num_key_value_heads"] = given.get("num_global_key_value_heads") if keys_are_values else None

        fields = {"head_dim": "head_size", "num_key_value_heads": "kv_heads"}
        for key in own.keys() - fields.keys():
            raise UserError(f"config.json's per_layer_config sets {key}, which is not implemented.")
        own = {key: value for key, value in own.items() if value}
        layer = super().dense_layer(given | own, index)
        return self.changed(layer, {"v": ""} if keys_are_values else {}, **{fields[key]: own[key] for key in own})


# What checkpoints call the modules of a layer with experts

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

# What transformers assumes for a key that config.json leaves out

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

# The families that came after rope_scaling have only rope_parameters.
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

# By config.json's model_type. `families.IN_LAYERS` lists the same names.
FAMILIES = {
    "ministral3": Special(
        LLAMA,
        _MINISTRAL3,
        f"{_NEW_KEYS} sliding_window llama_4_scaling_beta",
        optional_bias="",
        sliding="all",
        mixer="sharpening_attention",
    ),
    "qwen3_5_text": Qwen35(LLAMA | QK_NORMS, _QWEN3_5, _QWEN3_5_KEYS, norm="gemma", mixer="gated_attention"),
    "qwen3_5_moe_text": Qwen35(
        LLAMA | QK_NORMS,
        _QWEN3_5 | {"num_experts_per_tok": 8, "shared_expert_intermediate_size": 512},
        f"{_QWEN3_5_KEYS} {_EXPERT_KEYS} moe_intermediate_size",
        norm="gemma",
        mixer="gated_attention",
        sparse=Sparse("shared_expert", _QWEN_EXPERTS | _SHARED_EXPERT, apart="gate_proj up_proj down_proj"),
    ),
    "qwen3_moe": Special(
        LLAMA | QK_NORMS,
        {"sliding_window": 4096, "max_position_embeddings": 32768, "num_experts_per_tok": 8, "norm_topk_prob": False},
        f"{QWEN_KEYS} {_EXPERT_KEYS} moe_intermediate_size decoder_sparse_step mlp_only_layers",
        sliding="switched",
        sparse=Sparse("experts", _QWEN_EXPERTS, apart="gate_proj up_proj down_proj"),
    ),
    "mixtral": Special(
        LLAMA,
        {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_position_embeddings": 131072, "num_experts_per_tok": 2},
        f"{LLAMA_KEYS} {_EXPERT_KEYS} sliding_window router_jitter_noise",
        optional_bias="",
        sliding="all",
        sparse=Sparse("experts", _MIXTRAL_EXPERTS, apart="w1 w3 w2"),
        in_memory=_STACKS | {"router": "mlp.gate"},
    ),
    "gemma4_text": Gemma4(
        GEMMA | QK_NORMS | {"output_scale": "layer_scalar"},
        _GEMMA4,
        _GEMMA4_KEYS,
        sliding="pattern",
        scales_embedding=True,
        mixer="normed_values",
        sparse=Sparse("experts_beside_mlp", _GEMMA_EXPERTS),
    ),
    "gpt_oss": Special(
        LLAMA | {"sinks": "self_attn.sinks"},
        _GPT_OSS,
        f"{LLAMA_KEYS} {_EXPERT_KEYS} layer_types experts_per_token initial_context_length",
        biased="router experts_up experts_down",
        sliding="pattern",
        mixer="sinks",
        sparse=Sparse("clamped_experts", _NO_MLP | _STACKS | {"router": "mlp.router"}, transposed=True),
    ),
}
