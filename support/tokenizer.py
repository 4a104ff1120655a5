"""A model's tokenizer: `tokenizers`, plus the special tokens and the chat template that are kept beside it."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers, processors

from support import UserError, read_json, write_json
from support.options import Options

END = "<|endoftext|>"
CHATML = r"""{% if tools %}{{ '<|im_start|>system\n<tools>\n' + tools | tojson + '\n</tools><|im_end|>\n' }}{% endif %}
{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' -}}
  {{ '<think>\n' + m['reasoning_content'] + '\n</think>\n\n' if 'reasoning_content' in m and m['reasoning_content'] -}}
  {{ m['content'] or '' }}{% if 'tool_calls' in m %}{% for call in m['tool_calls'] or [] -%}
  {{ '<tool_call>' + call['function'] | tojson + '</tool_call>' }}{% endfor %}{% endif %}{{ '<|im_end|>\n' -}}
{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""
RESERVED = re.compile(r"[<\[]\|?(reserved|unused|control|dummy|placeholder|extra|special)[a-z_]*\d+\|?[>\]]", re.I)
NAMES = ("bos_token", "eos_token", "unk_token", "pad_token")
ESCAPE = "\ufdd0\ufdd1"  # Unicode noncharacters. Put inside a token's spelling, they keep it plain text: see `variant`


@dataclass(eq=False)
class Tokenizer:
    backend: Any  # a tokenizers.Tokenizer
    named: dict[str, str]  # "eos_token" and its kin, as templates and tokenizer_config.json name them
    template: str = ""
    settings: dict[str, Any] = field(default_factory=dict)  # what else the export's tokenizer_config.json keeps
    reuse_reserved: bool = True
    pieces: bytes = b""  # SentencePiece's tokenizer.model, which is only passed on
    new_ids: list[int] = field(default_factory=list)  # their embedding rows are yet to be initialised
    memo: dict[Any, Any] = field(default_factory=dict)  # whatever is derived from the vocabulary or the template

    def __post_init__(self) -> None:
        self.memo.clear()
        self.size = max(self.backend.get_vocab().values()) + 1
        added = sorted(self.backend.get_added_tokens_decoder().items())
        self.added = {token.content: index for index, token in added}
        self.special = {token.content: index for index, token in added if token.special}
        self.eos_token = self.named["eos_token"]
        self.eos_id: int = self.backend.token_to_id(self.eos_token)
        self.pad_id: int = self.backend.token_to_id(self.named["pad_token"])
        probe = self.backend.encode("a")
        self.prefix: list[int] = probe.ids[: [*probe.special_tokens_mask, 0].index(0)]  # BOS, if the tokenizer adds it

    def encode(self, text: str) -> list[int]:
        """The ids of a prompt, with BOS once if the tokenizer adds one."""
        return self.opened(self.backend.encode(text, add_special_tokens=False).ids)

    def opened(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self.prefix)] == self.prefix else self.prefix + ids

    def decode(self, ids: Any, after: Any = ()) -> str:
        """Decoded alone, a continuation may lose its first space, so `after` takes the ids that it follows."""
        before, decode = [*map(int, after)], partial(self.backend.decode, skip_special_tokens=False)
        return decode([*before, *map(int, ids)]).removeprefix(decode(before))

    def variant(self, joined: bool, escaped: bool) -> tokenizers.Tokenizer:
        """`joined` is for text that continues other text, and so must not be given a leading space.

        `escaped` deletes ESCAPE after the added tokens have been matched, so a token that it broke up stays text.
        """
        if (joined, escaped) not in self.memo:
            spec = json.loads(self.backend.to_str())
            changes = {key: unprefixed(spec[key]) if joined else spec[key] for key in ("normalizer", "pre_tokenizer")}
            if escaped:
                steps = [{"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}, changes["normalizer"]]
                changes["normalizer"] = {"type": "Sequence", "normalizers": [step for step in steps if step]}
                changes["added_tokens"] = [token | {"normalized": False} for token in spec["added_tokens"]]
            same = all(spec[key] == value for key, value in changes.items())
            self.memo[joined, escaped] = self.backend if same else self.backend.from_str(json.dumps(spec | changes))
        return self.memo[joined, escaped]

    def add(self, tokens: list[str]) -> None:
        """Make each string one special token. A new one takes a reserved slot, or else the next id."""
        if any(not token.strip() for token in tokens):
            raise UserError("A special token cannot be empty, or only whitespace.")
        wanted = [token for token in dict.fromkeys(tokens) if token not in self.special]
        new = [token for token in wanted if self.backend.token_to_id(token) is None]
        in_use = " ".join([self.template, *self.named.values(), *tokens, self.decode(self.new_ids)])
        slots = [name for name in self.added if RESERVED.fullmatch(name) and name not in in_use]
        if new and slots and self.reuse_reserved:
            self.backend = renamed(self.backend, dict(zip(slots, new)))
        self.backend.add_special_tokens([AddedToken(token, special=True, normalized=False) for token in wanted])
        self.new_ids = sorted({*self.new_ids, *(self.backend.token_to_id(token) for token in new)})
        self.__post_init__()

    def use_chatml(self) -> None:
        # Models that are trained with a BOS need it, and `apply_chat_template` adds none of its own.
        opener = "".join(self.backend.id_to_token(index) for index in self.prefix)
        self.template = ("{{ " + json.dumps(opener) + " }}" if opener else "") + CHATML
        self.add(["<|im_start|>", "<|im_end|>"])

    def fingerprint(self) -> str:
        return hashlib.sha256(repr((self.backend.to_str(), self.named, self.template)).encode()).hexdigest()

    def save(self, folder: Path) -> None:
        """The generic class is named, since a family's own class may rebuild parts of tokenizer.json in its own way."""
        spec = json.loads(self.backend.to_str())
        if (merges := spec["model"].get("merges")) and not any(" " in part for pair in merges for part in pair):
            spec["model"]["merges"] = [" ".join(pair) for pair in merges]  # `tokenizers` before 0.20 reads only this
        (folder / "tokenizer.json").write_text(json.dumps(spec, ensure_ascii=False), encoding="utf-8")
        special = [token for token in self.special if token not in self.named.values()]
        settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
        settings["model_input_names"] = ["input_ids", "attention_mask"]
        settings["additional_special_tokens"] = [token for token in special if not RESERVED.fullmatch(token)]
        if self.pieces:  # llama.cpp converts from this file, and then takes the added tokens from the settings
            (folder / "tokenizer.model").write_bytes(self.pieces)
            settings["added_tokens_decoder"] = {token.pop("id"): token for token in spec["added_tokens"]}
        if self.template:
            settings["chat_template"] = self.template  # older readers look here, newer ones in the file
            (folder / "chat_template.jinja").write_text(self.template, encoding="utf-8", newline="")
        write_json(folder / "tokenizer_config.json", self.settings | dict.fromkeys(NAMES) | self.named | settings)


def load(folder: Path, config: dict[str, Any], options: Options) -> Tokenizer:
    settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    backend = read_backend(folder, settings)
    named = {}
    for name in NAMES:
        token, index = settings.get(name), config.get(f"{name}_id")
        index = index[0] if isinstance(index, list) and index else index
        if name not in settings and isinstance(index, int) and index >= 0:  # configs often name a wrong, ordinary id
            token = "".join(re.findall(r"^[<\[].+[>\]]$", backend.id_to_token(index) or ""))
        if token := token.get("content") if isinstance(token, dict) else token:
            named[name] = token
    named["eos_token"] = options.eot or named.get("eos_token", END)
    fallback = named["eos_token"] if backend.token_to_id(END) is None else END
    named["pad_token"] = options.pad or named.get("pad_token", fallback)
    kept: dict[str, Any] = {key: settings[key] for key in ("model_max_length", "padding_side") if key in settings}
    template = read_template(folder, settings, options.chat_template)
    tok = Tokenizer(backend, named, template, kept, options.reuse_reserved_tokens)
    tok.pieces = (folder / "tokenizer.model").read_bytes() if (folder / "tokenizer.model").is_file() else b""
    tok.new_ids = list(range(config.get("vocab_size", tok.size), tok.size))
    tok.add([*named.values(), *options.add_special_tokens])
    if options.chat_template.lower() == "chatml":
        tok.use_chatml()
    if len(tok.backend.encode("").ids) > len(tok.prefix):  # it appends an end token, which no prompt should have
        opener = [(tok.backend.id_to_token(index), index) for index in tok.prefix]
        pattern = [*(token for token, _ in opener), "$A"]
        tok.backend.post_processor = processors.TemplateProcessing(single=pattern, special_tokens=opener)
    return tok


def read_backend(folder: Path, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    try:
        if (folder / "tokenizer.json").is_file():
            backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        elif (folder / "vocab.json").is_file() and (folder / "merges.txt").is_file():
            backend = tokenizers.Tokenizer(models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt")))
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
            backend.decoder = decoders.ByteLevel()
        else:
            raise FileNotFoundError("it has no tokenizer.json, nor vocab.json and merges.txt")
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise UserError(f"Cannot read a tokenizer in {folder}: {error}. Give another with --tokenizer.") from None
    backend.no_truncation()
    backend.no_padding()
    listed = {index: {"content": name} for name, index in read_json(folder / "added_tokens.json").items()}
    listed |= {int(index): token for index, token in settings.get("added_tokens_decoder", {}).items()}
    known = backend.get_added_tokens_decoder()
    backend.add_tokens([AddedToken(**listed[index]) for index in sorted(listed) if index not in known])
    return backend


def read_template(folder: Path, settings: dict[str, Any], choice: str) -> str:
    if choice.lower() == "chatml":
        return ""
    path = Path(choice).expanduser() if choice else folder / "chat_template.jinja"
    if choice or path.is_file():
        try:
            return path.read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read the chat template ({error}). Give a Jinja file, or chatml.") from None
    template = settings.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template") or ""
    if isinstance(template, list):
        return next((entry["template"] for entry in template if entry["name"] == "default"), "")
    return template


def renamed(backend: tokenizers.Tokenizer, names: dict[str, str]) -> tokenizers.Tokenizer:
    spec = json.loads(backend.to_str())
    for token in spec["added_tokens"]:
        if token["content"] in names:
            token.update(content=names[token["content"]], special=True, normalized=False, lstrip=False, rstrip=False)
    vocab = spec["model"]["vocab"]  # a mapping to ids, or Unigram's list of scored pieces
    entries = [(names.get(name, name), value) for name, value in (vocab.items() if isinstance(vocab, dict) else vocab)]
    spec["model"]["vocab"] = dict(entries) if isinstance(vocab, dict) else entries
    return backend.from_str(json.dumps(spec))


def unprefixed(step: Any) -> Any:
    """A normalizer's or a pre-tokenizer's JSON, without the space that it puts before a text."""
    if isinstance(step, list):
        return [unprefixed(item) for item in step]
    if not isinstance(step, dict):
        return step
    if step.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    off = {"prepend_scheme": "never", "add_prefix_space": False}
    return {key: off.get(key, unprefixed(value)) for key, value in step.items()}
