"""Bring older tokenizers to the usual form: those with no tokenizer.json, and those that end every text with a token.

vocab.json and merges.txt do not say how text is split in words. That follows from the class in `transformers`.
"""

from pathlib import Path
from typing import Any

from support import read_json
from support.rows.tokenizer import END, Spec, is_format_2, spelling_of

_QWEN_WORD = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CLASS_OF_MODEL = {
    **dict.fromkeys(["gpt2", "gptj"], "GPT2"),
    **dict.fromkeys(["gpt_neox", "olmoe"], "GPTNeoX"),
    **dict.fromkeys(["qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next"], "Qwen2"),
}


def read(folder: Path, settings: dict[str, Any]) -> Spec:
    """Return what the folder's tokenizer.json would hold."""
    kind = _class_of(read_json(folder / "config.json"), settings)
    vocab = read_json(folder / "vocab.json")
    lines = (folder / "merges.txt").read_text("utf-8").split("\n")
    merges = [line for line in lines if line and not line.startswith("#version")]

    byte_level = {"type": "ByteLevel", "add_prefix_space": bool(settings.get("add_prefix_space")), "trim_offsets": True}
    splitter: dict[str, Any] = byte_level
    if kind == "Qwen2":  # the others split as GPT-2 does, which ByteLevel has built in
        words = {"type": "Split", "pattern": {"Regex": _QWEN_WORD}, "behavior": "Isolated", "invert": False}
        splitter = {"type": "Sequence", "pretokenizers": [words, byte_level | {"use_regex": False}]}

    spec = {
        "version": "1.0",
        "normalizer": None if kind == "GPT2" else {"type": "NFC"},
        "pre_tokenizer": splitter,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }
    bos = spelling_of(settings.get("bos_token", None if kind == "Qwen2" else END))
    if bos and settings.get("add_bos_token"):
        added = {token["content"]: int(index) for index, token in settings["added_tokens_decoder"].items()}
        spec["post_processor"] = prefix_only(spec, [(bos, (added | vocab)[bos])])
    return spec


def _class_of(config: dict[str, Any], settings: dict[str, Any]) -> str:
    model_type = config.get("model_type", "")
    named = settings.get("tokenizer_class") or config.get("tokenizer_class") or ""
    kind = named.removesuffix("Fast").removesuffix("Tokenizer")
    if model_type == "qwen2" or not kind:  # many of its folders name a wrong class, which `transformers` overrules
        kind = _CLASS_OF_MODEL.get(model_type, "")

    # Granite, OLMo and Qwen3.5 name these classes and split in their own ways, which only their tokenizer.json holds.
    is_believed = model_type in ("", "llama", *_CLASS_OF_MODEL) and "auto_map" not in settings
    if kind not in _CLASS_OF_MODEL.values() or not is_believed:
        raise ValueError("it has no tokenizer.json, and vocab.json does not say how this model splits text in words")
    return kind


def prefix_only(spec: Spec, prefix: list[tuple[str, int]]) -> dict[str, Any]:
    """Return a post-processor that puts these tokens, each given with its id, before a text, and nothing after it."""
    if is_format_2(spec):
        single: list[Any] = [{"ids": [token_id], "type_id": 0} for _, token_id in prefix]
        single.append({"seq": "A", "type_id": 0})
        return {"type": "TemplateProcessing", "single": single, "pair": [*single, {"seq": "B", "type_id": 1}]}

    single = [{"SpecialToken": {"id": token, "type_id": 0}} for token, _ in prefix]
    single.append({"Sequence": {"id": "A", "type_id": 0}})
    pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
    special = {token: {"id": token, "ids": [number], "tokens": [token]} for token, number in prefix}
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}
