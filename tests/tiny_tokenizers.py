"""Tiny tokenizers in the styles of the published ones, and ways to load and export them."""

import json
from functools import cache

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

import tiny
from support import hub
from support.options import Options
from support.rows import tokenizer

CORPUS = ["the sunset is red\n\nsun set, sunset.\n\nsunset hello there assistant user system"] * 5
STYLES = ["bytes", "spaced bytes", "metaspace", "prepend"]  # GPT-2, RoBERTa-like, and new and old Llama


@cache
def trained(style):
    backend = tokenizers.Tokenizer(models.BPE(byte_fallback="bytes" not in style))
    if "bytes" in style:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=style == "spaced bytes")
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Replace("▁", " ")
        alphabet = [*map(chr, range(33, 127)), "\n", "é"]
    backend.train_from_iterator(CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    if style == "prepend":
        backend.pre_tokenizer = None
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return backend.to_str()


def write_tokenizer(folder, style="bytes", special=(), ordinary=(), wrap="", **settings):
    """`wrap` is the post-processor's pattern, such as "<s> $A"."""
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"} | settings
    backend = tokenizers.Tokenizer.from_str(trained(style))
    backend.add_special_tokens([*filter(None, [settings["bos_token"], settings["eos_token"]]), *special])
    backend.add_tokens(list(ordinary))
    if wrap:
        ids = [(token, backend.token_to_id(token)) for token in wrap.split() if token != "$A"]
        backend.post_processor = processors.TemplateProcessing(single=wrap, special_tokens=ids)
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def load(folder, config=None, **options):
    return tokenizer.load(folder, config or {}, Options(**options))


def hub_folder(model):
    tiny.skip_unless_served(model)
    return hub.fetch(model, "", weights=False)


def exported(tok, tmp_path, model_type="llama"):
    (folder := tmp_path / "export").mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    tok.save(folder)
    assert load(folder).fingerprint() == tok.fingerprint()
    return AutoTokenizer.from_pretrained(folder)
