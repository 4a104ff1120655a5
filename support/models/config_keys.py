"""The keys of a config.json that a family does not read: which are harmless, which are refused, and which are unknown.

`transformers` passes over such keys in silence. But a config that has one may be of another architecture, under a
borrowed model_type, and would then be trained as the wrong model.
"""

import re
from collections.abc import Collection
from typing import Any

from support import UserError

# Every family reads these, under these names or its own.
_SHARED = """
    model_type vocab_size hidden_size num_hidden_layers num_attention_heads intermediate_size max_position_embeddings
    hidden_act rms_norm_eps tie_word_embeddings initializer_range attention_bias
"""
# Bookkeeping, defaults for sampling, other tasks' heads, and choices of kernel. A dropout is reported by itself.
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
_HARMLESS_PATTERN = re.compile(r"_.*|(summary|output)_.*|.*(_token_id|dropout|pdrop)")

# Keys that change the maths in some architecture, and the values, beside null, at which they do nothing.
_OFF = (False,)  # which equals 0 too
_MATHS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        """
        n_routed_experts n_shared_experts moe_intermediate_size enable_moe_block no_rope_layer_interval kv_lora_rank
        q_lora_rank use_qk_norm qk_norm qk_layernorm attention_chunk_size attn_temperature_tuning attn_output_gate
        alibi use_alibi parallel_attn use_parallel_residual apply_residual_connection_post_layernorm norm_head
        swiglu_limit scale_depth num_kv_shared_layers hidden_size_per_layer_input is_encoder_decoder lm_head_bias
        mlp_bias rope_interleaved use_mrope mrope_section llama_4_scaling llama_4_scaling_beta rotary_dim
        rope_local_base_freq use_sliding_window sliding_window_pattern attention_multiplier query_pre_attn_scalar
        attn_logit_softcapping final_logit_softcapping scale_attn_by_inverse_layer_idx
        rope_scaling rope_parameters head_dim num_key_value_heads global_head_dim attention_k_eq_v decoder_sparse_step
        shared_expert_intermediate_size top_k_experts full_attention_interval swiglu_alpha
        """.split(),  # noqa: SIM905
        _OFF,
    ),
    **dict.fromkeys(["num_local_experts", "num_experts", "num_experts_per_tok"], (0, 1)),
    **dict.fromkeys(
        """
        embedding_multiplier residual_multiplier logits_scaling logit_scale scale_emb partial_rotary_factor rotary_pct
        rope_ratio interpolate_factor full_attn_mod no_rope_layers scale_attn_weights is_causal rotary
        """.split(),  # noqa: SIM905
        (1,),  # which equals True too
    ),
    "layer_types": ("full_attention",),
    "per_layer_config": ({},),
    "rope_theta": (1e4,),
}


def refuse_foreign_maths(raw: dict[str, Any], own: Collection[str]) -> None:
    """`own` are the keys that the family reads, beside those that all do."""
    given = list(raw.items())
    for group in ("rope_scaling", "rope_parameters"):
        if isinstance(raw.get(group), dict):
            given += raw[group].items()

    for key, value in given:
        if key in own or key not in _MATHS or value is None:
            continue
        values = value if isinstance(value, list) else [value]
        if any(one not in _MATHS[key] for one in values):
            problem = f"config.json sets {key} to {value!r:.60}, which is not implemented for {raw['model_type']}"
            raise UserError(f"{problem}. If the model does not really use it, remove it from a copy of the folder.")


def unknown(raw: dict[str, Any], own: Collection[str]) -> list[str]:
    """Those that are set, and that are neither read nor known to do nothing."""
    known = {*own, *_SHARED.split(), *_HARMLESS.split(), *_MATHS}
    given = [key for key, value in raw.items() if value is not None]
    return [key for key in given if key not in known and not _HARMLESS_PATTERN.fullmatch(key)]
