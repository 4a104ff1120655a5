"""Released names of the model and disk modules."""

from typing import Any

from legacy import _moved, _was
from support import adapter_writer, families, lora_choices, model_writer, output_folder, rotary

# The model and its files

_moved("support.families", model_writer, "with_old_rope_keys")
_moved("support.model_files", families, "peft_name MATRICES TOP BUFFERS PEFT_LEAVES")
_moved("support.model_files", lora_choices, "matching never_trained")
_moved("support.model_files", model_writer, "export_dtype write_model write_settings")
_moved("support.model_files", adapter_writer, "write_adapter")


@_was("support.families.layer")
def _layer(c: dict[str, Any], family: families.Family, index: int, size: int, length: int) -> families.Layer:
    return families.describe_layer(c, family, index, size, length)


@_was("support.families.rope_settings")
def _rope_settings(c: dict[str, Any], layer_type: str = "full_attention") -> dict[str, Any]:
    return rotary.keys_of(c, layer_type)


@_was("support.families.rope")
def _rope(r: dict[str, Any], c: dict[str, Any], size: int, length: int) -> rotary.Rope:
    return rotary.make_rope(r, c, size, length)


# The output folder

_moved("support.checkpoint", output_folder, "claim locked_folder read_run earlier_run known_version checkpoints")
_moved("support.checkpoint", output_folder, "begin finish write_run draft_in move remove EXPORT OURS HARMLESS")
