"""What config.json says of the layers that are not attention and an MLP, and what those cost. layers/ runs them."""

from dataclasses import dataclass
from typing import Any

from support import UserError
from support.models.rotary import Settings

# A delta net's modules and tensors, and what checkpoints call them. It has no others of attention's.
DELTA_NAMES = {
    "q": "",
    "k": "",
    "v": "",
    "q_norm": "",
    "k_norm": "",
    "delta_qkv": "linear_attn.in_proj_qkv",
    "delta_gate": "linear_attn.in_proj_z",
    "delta_strength": "linear_attn.in_proj_b",
    "delta_forget": "linear_attn.in_proj_a",
    "delta_taps": "linear_attn.conv1d.weight",
    "delta_log_rate": "linear_attn.A_log",
    "delta_forget_bias": "linear_attn.dt_bias",
    "delta_norm": "linear_attn.norm",
    "out": "linear_attn.out_proj",
}
CHUNK = 64  # tokens that a delta net takes at once


@dataclass(frozen=True)
class Delta:
    key_heads: int
    key_size: int
    value_heads: int  # a multiple of the key heads
    value_size: int
    taps: int  # of the convolution

    @property
    def widths(self) -> list[int]:
        """Of all heads' queries, keys and values."""
        keys = self.key_heads * self.key_size
        return [keys, keys, self.value_heads * self.value_size]

    @property
    def state_shapes(self) -> list[tuple[int, ...]]:
        """Of what it keeps of a sequence: the convolution's last inputs, and each head's matrix."""
        return [(self.taps - 1, sum(self.widths)), (self.value_heads, self.key_size, self.value_size)]

    def kept(self) -> int:
        """Numbers that the backward pass needs of each token: the inputs of the rule and of the gated norm."""
        return sum(self.widths) + 2 * self.widths[-1]

    def in_hand(self) -> int:
        """Numbers that each token takes only while this layer runs, counted at two bytes. An fp32 one counts twice."""
        state = self.key_size * self.value_size // CHUNK
        return 4 * sum(self.widths) + self.value_heads * (10 * CHUNK + 3 * state + 6 * self.value_size)

    def flops(self) -> int:
        """Of the rule for one token, forward and backward: two reads of each head's state, a write, and its carry."""
        return 3 * 2 * self.value_heads * self.key_size * (3 * self.value_size + self.key_size)


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    width: int  # of one expert's MLP
    renormalised: bool  # the chosen experts' weights sum to 1
    limit: float  # gpt-oss clamps what goes into the activation
    sharpness: float  # and has a steeper sigmoid in it

    def kept(self) -> int:
        """Numbers that the backward pass needs of each token: the chosen experts' gates and ups, and the chances."""
        return self.per_token * 2 * self.width + 2 * self.count

    def in_hand(self, model_width: int) -> int:
        """Numbers that each token takes only while this layer runs: its copy for each expert, and their gradients."""
        return self.per_token * (2 * model_width + 3 * self.width)


def delta_layer(given: Settings) -> dict[str, Any]:
    """How the settings of a delta net's layer differ from the model's. It has no keys or values to cache."""
    delta = Delta(
        key_heads=given["linear_num_key_heads"],
        key_size=given["linear_key_head_dim"],
        value_heads=given["linear_num_value_heads"],
        value_size=given["linear_value_head_dim"],
        taps=given["linear_conv_kernel_dim"],
    )
    return {"delta": delta, "heads": delta.value_heads, "head_size": delta.value_size, "kv_heads": 0, "biased": ()}


def experts_in(given: Settings, index: int) -> Experts | None:
    """Of a family that may have them. None where this layer is dense."""
    count = given.get("num_local_experts") or given.get("num_experts")
    if not count or not given.get("enable_moe_block", True):
        return None
    if index in (given.get("mlp_only_layers") or []) or (index + 1) % given.get("decoder_sparse_step", 1):
        return None

    per_token = given.get("top_k_experts") or given["num_experts_per_tok"]
    if not 0 < per_token <= count:
        raise UserError(f"config.json sends each token to {per_token} experts, but there are {count}.")
    return Experts(
        count=count,
        per_token=per_token,
        width=given.get("moe_intermediate_size") or given["intermediate_size"],
        renormalised=given.get("norm_topk_prob", True),
        limit=given.get("swiglu_limit", 0.0),
        sharpness=given.get("swiglu_alpha", 1.0),
    )


def own_heads(given: Settings, index: int, layer_type: str) -> dict[str, int]:
    """Gemma 4's full-attention layers have larger heads, and may have fewer for keys. Newer configs list each layer."""
    listed: dict[str, Any] = {}
    if given.get("per_layer_config") is not None:
        by_index = {int(key): value for key, value in given["per_layer_config"].items()}
        listed = by_index.get(index, {})
    elif layer_type == "full_attention":
        listed = {"head_dim": given.get("global_head_dim")}
        if given.get("attention_k_eq_v"):
            listed["num_key_value_heads"] = given.get("num_global_key_value_heads")

    ours = {"head_dim": "head_size", "num_key_value_heads": "kv_heads"}
    for key in listed.keys() - ours.keys():
        raise UserError(f"config.json's per_layer_config sets {key}, which is not implemented.")
    return {ours[key]: value for key, value in listed.items() if value}
