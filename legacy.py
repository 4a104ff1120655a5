"""Released names that the code has outgrown, as thin calls of the new code.

Nothing here is needed to train, and a copy of plaintune can do without this file. It is loaded only when a program asks
a module for a name that the module no longer has: `__getattr__` then looks in NAMES.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

from support import command_line

T = TypeVar("T")
NAMES: dict[str, Any] = {}  # "module.name", as it was released, and what it is now


def _moved(old_module: str, new_module: ModuleType, names: str) -> None:
    for name in names.split():
        NAMES[f"{old_module}.{name}"] = getattr(new_module, name)


def _was(released_name: str) -> Callable[[T], T]:
    def register(value: T) -> T:
        NAMES[released_name] = value
        return value

    return register


# The options

_moved("support.options", command_line, "parse override read_config to_fields is_list convert validate before_torch")
_moved("support.options", command_line, "NAMES SPELLINGS INSTEAD NEEDS DEMO EXAMPLES BOOLEANS")

_RELEASED_ORDER = """
    model revision tokenizer from_scratch eot pad add_special_tokens reuse_reserved_tokens chat_template data eval_data
    val_size max_seq_length min_length overlong columns dataset_text_field data_formatter_template response_template
    instruction_template prompt_style train_on_inputs text_split cross_document_attention token_dtype dedup
    skip_bad_rows objective beta simpo_gamma batch_size batch_tokens per_device_train_batch_size
    gradient_accumulation_steps num_train_epochs max_steps learning_rate lr_scheduler_type warmup_steps warmup_ratio
    min_lr_ratio weight_decay max_grad_norm adam_beta1 adam_beta2 adam_epsilon seed shuffle dropout lora_rank lora_alpha
    lora_dropout target_modules modules_to_save device precision attention compile tf32 micro_batch_tokens
    gradient_checkpointing shard_size packing share_prefixes cache_dir output_dir overwrite_output_dir
    resume_from_checkpoint logging_strategy logging_steps eval_strategy eval_steps save_strategy save_steps save_minutes
    save_total_limit save_dtype merge report_to prompt_file prompt_every prompt_tokens prompt_samples temperature top_k
    top_p repetition_penalty show dump download prompt chat system
"""


@_was("support.options.between")
def _between(first: str, stop: str) -> list[str]:
    names = _RELEASED_ORDER.split()
    return names[names.index(first) : names.index(stop)]
