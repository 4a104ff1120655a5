"""Loading, special tokens and the export, against `transformers`."""

import json
from pathlib import Path

import pytest
import tokenizers
from transformers import AutoTokenizer

from support import UserError
from tiny_tokenizers import STYLES, exported, hub_folder, load, write_tokenizer


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("wrap", ["", "<s> $A"])
def test_a_prompt_is_encoded_as_transformers_does(tmp_path, style, wrap):
    tok = load(write_tokenizer(tmp_path, style, wrap=wrap), {"bos_token_id": 5})
    for text in ["sunset", " the sun\n", "a</s>b", ""]:
        assert tok.encode(text) == AutoTokenizer.from_pretrained(tmp_path).encode(text)
    assert tok.encode("<s>sun").count(tok.added["<s>"]) == 1


def test_a_prompt_gets_no_end_token_here_or_from_the_export(tmp_path):
    tok = load(write_tokenizer(tmp_path, wrap="<s> $A </s>"))
    assert tok.decode(tok.encode("sun")) == "<s>sun"
    assert exported(tok, tmp_path).encode("sun") == tok.encode("sun")


def test_saved_truncation_and_padding_are_switched_off(tmp_path):
    path = write_tokenizer(tmp_path) / "tokenizer.json"
    backend = tokenizers.Tokenizer.from_file(str(path))
    backend.enable_truncation(8)
    backend.enable_padding(length=64)
    backend.save(str(path))
    tok = load(tmp_path)
    assert tok.decode(tok.encode("x" * 20)) == "x" * 20
    exported(tok, tmp_path)
    spec = json.loads((tmp_path / "export/tokenizer.json").read_text())
    assert spec["truncation"] is None and spec["padding"] is None
    assert isinstance(spec["model"]["merges"][0], str)  # the form that old readers know


@pytest.mark.parametrize(
    ("files", "options", "expected", "new"),
    [
        ({}, {}, "</s></s>", 0),
        ({"special": ["<|endoftext|>"]}, {"eot": "", "pad": ""}, "</s><|endoftext|>", 0),
        ({"special": ["<pad>"], "pad_token": {"content": "<pad>"}}, {}, "</s><pad>", 0),
        ({"eos_token": None}, {}, "<|endoftext|><|endoftext|>", 1),
        ({}, {"eot": "<end>", "pad": "<pad>"}, "<end><pad>", 2),
        ({}, {"eot": "<s>"}, "<s><s>", 0),
    ],
)
def test_end_and_pad_tokens(tmp_path, files, options, expected, new):
    tok = load(write_tokenizer(tmp_path, **files), **options)
    assert (tok.decode([tok.eos_id, tok.pad_id]), len(tok.new_ids)) == (expected, new)
    oracle = exported(tok, tmp_path)
    assert (oracle.eos_token_id, oracle.pad_token_id) == (tok.eos_id, tok.pad_id)


def test_the_config_names_the_end_token_only_if_it_looks_like_one(tmp_path):
    end = load(write_tokenizer(tmp_path)).eos_id
    (tmp_path / "tokenizer_config.json").unlink()
    assert load(tmp_path, {"eos_token_id": [end, 3]}).eos_token == "</s>"
    assert load(tmp_path, {"eos_token_id": 2}).eos_token == "<|endoftext|>"


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen2", "gemma2", "gpt_neox", "phi3", "mistral"])
def test_added_tokens_take_the_next_ids_once(tmp_path, model_type):
    size = load(write_tokenizer(tmp_path)).size
    tokens = ("<|a|>", "<|b|>", "<|a|>", "</s>", "sunset")
    tok = load(tmp_path, {"vocab_size": size + 28}, add_special_tokens=tokens)
    assert (tok.new_ids, tok.size) == ([size, size + 1], size + 2)
    oracle = exported(tok, tmp_path, model_type)
    assert len(oracle) == tok.size
    for token in tokens:
        assert oracle.encode(token) == tok.encode(token) and len(tok.encode(token)) == 1
        assert token in oracle.all_special_tokens


@pytest.mark.parametrize("in_vocab", [False, True])
def test_reserved_slots_come_first(tmp_path, in_vocab):
    slots = ["<|reserved_special_token_0|>", "<unused1>", "[control_2]", "<|dummy_3|>"]
    write_tokenizer(tmp_path, special=slots, pad_token=slots[3], chat_template="[control_2]")
    before = load(tmp_path)
    if in_vocab:
        spec = json.loads((tmp_path / "tokenizer.json").read_text())
        spec["model"]["vocab"] |= before.added
        (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    tokens = ("<a>", "<b>", "<c>")
    tok = load(tmp_path, add_special_tokens=tokens)
    assert tok.new_ids == [before.added[slots[0]], before.added[slots[1]], before.size]
    oracle = exported(tok, tmp_path)
    assert oracle.encode("".join(tokens)) == tok.new_ids and slots[0] not in oracle.get_vocab()
    assert load(tmp_path, add_special_tokens=tokens, reuse_reserved_tokens=False).new_ids[0] == before.size


def test_the_oldest_spelling_of_metaspace_gives_a_reply_no_space(tmp_path):
    path = write_tokenizer(tmp_path, "metaspace") / "tokenizer.json"
    oldest = {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"pre_tokenizer": oldest}))
    tok = load(tmp_path)
    assert [tok.decode(tok.encode_parts(["set"], joined)[0]) for joined in (False, True)] == [" set", "set"]


def test_ids_beyond_the_embedding_are_new(tmp_path):
    size = load(write_tokenizer(tmp_path)).size
    assert load(tmp_path, {"vocab_size": size - 2}).new_ids == [size - 2, size - 1]


def test_a_wrappers_language_model_has_the_vocabulary_and_its_outer_config_the_end_token(tmp_path):
    tok = load(write_tokenizer(tmp_path))
    (tmp_path / "tokenizer_config.json").unlink()
    inner = {"vocab_size": tok.size - 1, "eos_token_id": tok.added["<s>"]}
    wrapped = load(tmp_path, {"model_type": "mistral3", "eos_token_id": tok.eos_id, "text_config": inner})
    assert (wrapped.eos_token, wrapped.new_ids) == ("</s>", [tok.size - 1])


SPLIT_IN_MANY_WAYS = "It'S 2024 (sunset).\n\n  the e\u0301 नमस्ते"


def write_two_files(folder, model_type, **settings):
    """The merges are learned with no splitting, so that each way of splitting gives other ids."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    special = ["<|endoftext|>", "<|padding|>", "<in>"]
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, special_tokens=special, show_progress=False)
    backend.train_from_iterator([SPLIT_IN_MANY_WAYS], trainer)
    backend.model.save(str(folder))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "added_tokens.json").write_text(json.dumps({"<new>": backend.get_vocab_size()}))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gpt2", {}),
        ("gptj", {"add_prefix_space": True, "add_bos_token": True}),
        ("gpt_neox", {}),
        ("qwen2", {}),
        ("qwen2", {"tokenizer_class": "GPT2Tokenizer"}),
        ("qwen3", {"tokenizer_class": "Qwen2Tokenizer"}),
        ("llama", {"tokenizer_class": "Qwen2TokenizerFast"}),
        ("llama", {"tokenizer_class": "GPT2Tokenizer"}),
    ],
)
def test_vocab_and_merges_alone(tmp_path, model_type, settings):
    tok = load(write_two_files(tmp_path, model_type, additional_special_tokens=["<in>"], **settings))
    text = SPLIT_IN_MANY_WAYS + "<new><in><|endoftext|>"
    expected = AutoTokenizer.from_pretrained(tmp_path).encode(text)
    assert tok.encode(text) == expected == exported(tok, tmp_path, model_type).encode(text)


@pytest.mark.parametrize(
    ("model_type", "named"),
    [("llama", None), ("gpt2", "CLIPTokenizer"), ("olmo2", "GPT2Tokenizer"), ("qwen3_5", "Qwen2Tokenizer")],
)
def test_vocab_and_merges_with_an_unknown_splitting_are_refused(tmp_path, model_type, named):
    with pytest.raises(UserError, match="how this model splits.*--tokenizer"):
        load(write_two_files(tmp_path, model_type, tokenizer_class=named))


@pytest.mark.parametrize("folder_is", ["old", "saved by transformers 4", "our export"])
def test_the_older_files_count_where_they_do_in_transformers(tmp_path, folder_is):
    listed = {"added_tokens_decoder": {}} if "transformers" in folder_is else {}
    tok = load(write_tokenizer(tmp_path, special=["<e>"], **listed))
    if folder_is == "our export":
        tok.save(tmp_path)
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": {"content": "<e>"}}')
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<old>": tok.size}))
    tok, oracle = load(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    assert tok.eos_token == oracle.eos_token == ("<e>" if folder_is == "old" else "</s>")
    assert tok.encode("a<old>") == oracle.encode("a<old>")


def test_where_the_template_comes_from(tmp_path):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]
    seen = [load(write_tokenizer(tmp_path, chat_template=named))]
    for name in ("chat_template.jinja", "mine.jinja"):
        (tmp_path / name).write_text(name)
    seen += [load(tmp_path), load(tmp_path, chat_template=str(tmp_path / "mine.jinja"))]
    assert [tok.template for tok in seen] == ["listed", "chat_template.jinja", "mine.jinja"]
    assert len({tok.fingerprint() for tok in seen}) == 3


def test_mistakes_are_named(tmp_path):
    with pytest.raises(UserError, match="no tokenizer.json"):
        load(tmp_path)
    write_tokenizer(tmp_path)
    with pytest.raises(UserError, match="absent.jinja"):
        load(tmp_path, chat_template="absent.jinja")
    with pytest.raises(UserError, match="empty"):
        load(tmp_path, add_special_tokens=("",))
    (tmp_path / "tokenizer.json").write_text("version https://git-lfs")
    with pytest.raises(UserError, match="Cannot read a tokenizer"):
        load(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2", "EleutherAI/pythia-70m"])
def test_published_tokenizers(tmp_path, model):
    config = json.loads(((folder := hub_folder(model)) / "config.json").read_text())
    tok, source = load(folder, config, add_special_tokens=("<|user|>",)), AutoTokenizer.from_pretrained(folder)
    text = "It costs $1,234.\n\n    Déjà vu<|endoftext|>"
    assert (tok.encode(text), tok.eos_id) == (source.encode(text), source.eos_token_id)
    tok.use_chatml()
    oracle, text = exported(tok, tmp_path, config["model_type"]), text + "<|user|> <|im_end|>"
    assert oracle.encode(text) == tok.encode(text) and oracle.chat_template == tok.template
    assert oracle.encode("<|user|>") == [len(source)]


def test_a_sentencepiece_file_is_passed_on_with_the_added_tokens_listed(tmp_path):
    """llama.cpp's converter reads these two. transformers must go on reading tokenizer.json."""
    (write_tokenizer(tmp_path) / "tokenizer.model").write_bytes(b"\n\x0epieces")
    tok = load(tmp_path, add_special_tokens=("<|user|>",))
    oracle = exported(tok, tmp_path)
    folder = Path(oracle.name_or_path)
    listed = json.loads((folder / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    assert (folder / "tokenizer.model").read_bytes() == b"\n\x0epieces"
    assert {token["content"]: int(index) for index, token in listed.items() if token["special"]} == tok.special
    assert oracle.encode("a <|user|> b") == tok.encode("a <|user|> b") == load(folder).encode("a <|user|> b")
