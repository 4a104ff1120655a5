"""A model's tokenizer: tokenizer.json, plus the special tokens and the chat template that are kept beside it.

`tokenizers` 0.2x and 1.x encode alike, but 1.x saves a format that 0.2x, and so `transformers`, cannot read. So every
change is made to the file's own JSON, the *spec*, and that is what the export gets. The library only encodes and
decodes. `_backend_of`, `_added_tokens_of` and `_encode_batch` hold all that differs between its two versions.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import tokenizers

from extras.weights import wrappers
from support import UserError, read_json, write_json
from support.options import TokenOptions, template_kwargs

Spec = dict[str, Any]  # the contents of a tokenizer.json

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

# Settings that the export leaves out. They would make `transformers` rebuild or cut what tokenizer.json has settled, or
# they name code, files and tokens that may no longer be there. All the others are kept.
_STALE = re.compile(
    r"add_(bos_token|eos_token|prefix_space)|legacy|from_slow|split_special_tokens|max_length|stride|truncation_strategy"
    r"|pad_to_multiple_of|added_tokens_decoder|additional_special_tokens|chat_template|auto_map|backend|is_local"
    r"|local_files_only|_?name_or_path|.*_file"
)
_IS_VERSION_1 = hasattr(tokenizers.Tokenizer, "compile")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")  # of an added token
_SPECIAL = dict.fromkeys(_FLAGS, False) | {"special": True}


def _backend_of(spec: Spec) -> Any:
    """The library's object that encodes and decodes."""
    if _IS_VERSION_1 and os.environ.get("TOKENIZERS_PARALLELISM") == "false":  # which only 0.2x reads by itself
        tokenizers.set_max_threads(1)  # type: ignore[attr-defined]
    backend: Any = tokenizers.Tokenizer.from_str(json.dumps(spec))
    return backend.compile() if _IS_VERSION_1 else backend


def _added_tokens_of(backend: Any) -> list[dict[str, Any]]:
    """As a spec lists them. The library numbers added tokens by itself, so its ids count, and not the file's."""
    by_id = backend.added_tokens if _IS_VERSION_1 else backend.get_added_tokens_decoder()
    entries = []
    for token_id, token in sorted(by_id.items()):
        flags = {flag: getattr(token, flag) for flag in _FLAGS}
        entries.append({"id": token_id, "content": token.content, **flags})
    return entries


def _encode_batch(backend: Any, texts: list[str]) -> list[list[int]]:
    # In 0.2x it is the `_fast` method that leaves out the offsets, which nothing here needs.
    encode = backend.encode_batch if _IS_VERSION_1 else backend.encode_batch_fast
    return [encoding.ids for encoding in encode(texts, add_special_tokens=False)]


@dataclass(eq=False)
class Tokenizer:
    backend: Any  # what `tokenizers` made of the spec
    named: dict[str, str]  # "eos_token" and its kin, as templates and tokenizer_config.json name them
    template: str = ""
    settings: dict[str, Any] = field(default_factory=dict)  # what else the export's tokenizer_config.json keeps
    reuse_reserved: bool = True
    pieces: bytes = b""  # SentencePiece's tokenizer.model, which is only passed on
    new_ids: list[int] = field(default_factory=list)  # their embedding rows are yet to be initialised
    memo: dict[Any, Any] = field(default_factory=dict)  # whatever is derived from the vocabulary or the template
    spec: Spec = field(default_factory=dict, repr=False)
    rows_wanted: int = 0  # by the tokens that were asked for. Its own may lie past the embedding, and never be used
    other_templates: dict[str, str] = field(default_factory=dict)  # by name, beside the default one
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    own: set[str] = field(default_factory=set)  # the tokens that the user added

    def __post_init__(self) -> None:
        self.memo.clear()
        self.spec = self.spec or json.loads(self.backend.to_str())
        self.spec["added_tokens"] = _added_tokens_of(self.backend)

        self.size = max(self.backend.get_vocab().values()) + 1
        self.added = {token["content"]: token["id"] for token in self.spec["added_tokens"]}
        self.special = {token["content"]: token["id"] for token in self.spec["added_tokens"] if token["special"]}
        self.eos_token = self.named["eos_token"]
        self.eos_id: int = self.backend.token_to_id(self.eos_token)
        self.pad_id: int = self.backend.token_to_id(self.named["pad_token"])
        self.prefix = _leading_ids(self.backend)  # BOS, if the tokenizer adds it

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process makes its own backend and memo."""
        values = {one.name: getattr(self, one.name) for one in fields(self) if one.name not in ("backend", "memo")}
        return _rebuilt, (values,)

    @property
    def other_named(self) -> dict[str, str]:
        """Such as `mask_token`, which a template may write too."""
        extra = self.settings.get("extra_special_tokens")
        tokens = self.settings | (extra if isinstance(extra, dict) else {})
        spellings = {name: _spelling(token) for name, token in tokens.items() if name.endswith("_token")}
        return {name: token for name, token in spellings.items() if isinstance(token, str) and name not in NAMES}

    def _change(self, **changes: Any) -> None:
        self.spec = self.spec | changes
        self.backend = _backend_of(self.spec)
        self.__post_init__()

    def encode(self, text: str) -> list[int]:
        """The ids of a prompt, with BOS once if the tokenizer adds one."""
        [ids] = _encode_batch(self.backend, [text])
        return self.opened(ids)

    def encode_parts(self, texts: list[str], joined: bool = False, escaped: bool = False) -> list[list[int]]:
        """The ids of each text, on all cores and with no BOS. `variant` explains the two flags."""
        return _encode_batch(self.variant(joined, escaped), texts)

    def opened(self, ids: list[int]) -> list[int]:
        has_prefix = ids[: len(self.prefix)] == self.prefix
        return ids if has_prefix else self.prefix + ids

    def decode(self, ids: Iterable[int], after: Iterable[int] = ()) -> str:
        """Decoded alone, a continuation may lose its first space, so `after` takes the ids that it follows."""
        before = list(map(int, after))
        whole = self.backend.decode(before + list(map(int, ids)), skip_special_tokens=False)
        return whole.removeprefix(self.backend.decode(before, skip_special_tokens=False))

    def plain_text(self, ids: Iterable[int]) -> str:
        """Without the special tokens."""
        return self.backend.decode(list(map(int, ids)), skip_special_tokens=True)

    def variant(self, joined: bool, escaped: bool) -> Any:
        """A backend for text that needs other rules.

        `joined` is for text that continues other text, and so must not be given a leading space.
        `escaped` deletes ESCAPE after the added tokens have been matched, so a token that it broke up stays text.
        """
        if (joined, escaped) not in self.memo:
            spec = self.spec
            if joined:
                spec = _without_leading_space(spec)
            if escaped:
                spec = _deleting_escapes(spec)
            self.memo[joined, escaped] = self.backend if spec == self.spec else _backend_of(spec)
        return self.memo[joined, escaped]

    def add(self, tokens: list[str], special: bool = True) -> None:
        """Make each string one token. A new one takes a reserved slot, or else the next id.

        Decoding may skip a special token, and always keeps an ordinary one.
        """
        if any(not token.strip() for token in tokens):
            raise UserError("An added token cannot be empty, or only whitespace.")
        present = self.special if special else self.added
        wanted = [token for token in dict.fromkeys(tokens) if token not in present]
        new = [token for token in wanted if self.backend.token_to_id(token) is None]

        if wanted:
            templates = [self.template, *self.other_templates.values()]
            names = [*self.named.values(), *self.other_named.values(), *tokens]
            in_use = " ".join([*templates, *names, self.decode(self.new_ids)])
            slots = [name for name in self.added if RESERVED.fullmatch(name) and name not in in_use]
            renames = dict(zip(slots, new)) if self.reuse_reserved else {}
            spec = _with_tokens_renamed(self.spec, renames)
            flags = _SPECIAL | {"special": special}
            self._change(**_with_added_tokens(spec, [{"content": token, **flags} for token in wanted]))

        self.new_ids = sorted({*self.new_ids, *map(self.backend.token_to_id, new)})
        self.rows_wanted = max([self.rows_wanted] + [self.added[token] + 1 for token in tokens])
        self.memo.clear()

    def use_chatml(self) -> None:
        # Models that are trained with a BOS need it, and `apply_chat_template` adds none of its own.
        opener = "".join(map(self.backend.id_to_token, self.prefix))
        self.template = CHATML
        self.other_templates = {}
        if opener:
            self.template = "{{ " + json.dumps(opener) + " }}" + CHATML
        self.add(["<|im_start|>", "<|im_end|>"])

    def fingerprint(self) -> str:
        templates = [self.template, self.other_templates]
        return hashlib.sha256(json.dumps([self.spec, self.named, self.other_named, templates]).encode()).hexdigest()

    def save(self, folder: Path) -> None:
        (folder / "tokenizer.json").write_text(json.dumps(self.spec, ensure_ascii=False), encoding="utf-8")

        unnamed = [token for token in self.special if token not in self.named.values()]
        settings = self.settings | dict.fromkeys(NAMES) | self.named
        settings |= {
            # A family's own class may rebuild parts of tokenizer.json in its own way, so the generic one is named.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            "additional_special_tokens": [token for token in unnamed if not RESERVED.fullmatch(token)],
        }
        if isinstance(settings.get("extra_special_tokens"), list):  # transformers 5's name for the same list
            settings["extra_special_tokens"] = settings["additional_special_tokens"]
        if self.pieces:  # llama.cpp converts from this file, and then takes the added tokens from the settings
            (folder / "tokenizer.model").write_bytes(self.pieces)
            entries = map(dict, self.spec["added_tokens"])
            settings["added_tokens_decoder"] = {entry.pop("id"): entry for entry in entries}
        if self.other_templates:  # a chat_template.jinja would hide them
            templates = {"default": self.template} | self.other_templates
            settings["chat_template"] = [{"name": name, "template": text} for name, text in templates.items() if text]
        elif self.template:  # older readers look in the settings, and newer ones in the file
            settings["chat_template"] = self.template
            (folder / "chat_template.jinja").write_text(self.template, encoding="utf-8", newline="")
        write_json(folder / "tokenizer_config.json", settings)


def _rebuilt(values: dict[str, Any]) -> Tokenizer:
    return Tokenizer(_backend_of(values["spec"]), **values)


def load(folder: Path, config: dict[str, Any], options: TokenOptions) -> Tokenizer:
    config = wrappers.text_config(config)
    settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    spec, backend = _read(folder, settings)

    named = _named_tokens(settings, config, backend)
    named["eos_token"] = options.eot or named.get("eos_token", END)
    usual_pad = named["eos_token"] if backend.token_to_id(END) is None else END
    named["pad_token"] = options.pad or named.get("pad_token", usual_pad)

    template = read_template(folder, settings, options.chat_template)
    kept = {key: value for key, value in settings.items() if not _STALE.fullmatch(key)}
    tok = Tokenizer(backend, named, template, kept, options.reuse_reserved_tokens, spec=spec)
    tok.template_kwargs = template_kwargs(options)
    if not options.chat_template:
        tok.other_templates = {name: text for name, text in _templates(folder, settings).items() if name != "default"}
    if (folder / "tokenizer.model").is_file():
        tok.pieces = (folder / "tokenizer.model").read_bytes()
    tok.new_ids = list(range(config.get("vocab_size", tok.size), tok.size))
    tok.own = {*options.add_special_tokens, *options.add_tokens}
    for token in set(options.add_special_tokens) & set(options.add_tokens):
        raise UserError(f"{token} is in both --add_special_tokens and --add_tokens. Leave it out of one.")
    asked = {options.eot, options.pad, *tok.own}
    asked |= {token for token in named.values() if backend.token_to_id(token) is None}
    tok.add([*named.values(), *options.add_special_tokens])
    tok.add(list(options.add_tokens), special=False)
    tok.rows_wanted = max((tok.added[token] + 1 for token in asked if token), default=0)
    if options.chat_template.lower() == "chatml":
        tok.use_chatml()

    # Some tokenizers append an end token to every text, which no prompt should have.
    if len(tok.backend.encode("").ids) > len(tok.prefix):
        tok._change(post_processor=_prefix_only(tok))
    return tok


def _named_tokens(settings: dict[str, Any], config: dict[str, Any], backend: Any) -> dict[str, str]:
    """BOS, EOS and their kin: as the tokenizer's settings spell them, else by the ids in the model's config."""
    named = {}
    for name in NAMES:
        token = _spelling(settings.get(name))
        token_id = config.get(f"{name}_id")
        if isinstance(token_id, list) and token_id:
            token_id = token_id[0]
        if name not in settings and isinstance(token_id, int) and token_id >= 0:
            # Configs often name a wrong, ordinary id, so only a token in brackets is believed.
            spelling = backend.id_to_token(token_id) or ""
            token = spelling if re.fullmatch(r"[<\[].+[>\]]", spelling) else None

        if token:
            named[name] = token
    return named


def _spelling(token: Any) -> Any:
    """The settings give a token as a string, or as an object with its flags."""
    return token.get("content") if isinstance(token, dict) else token


def _read(folder: Path, settings: dict[str, Any]) -> tuple[Spec, Any]:
    """The spec, with the tokens that the files beside it add and with no truncation or padding; and its backend."""
    listed = {token_id: {"content": name} for name, token_id in read_json(folder / "added_tokens.json").items()}
    for token_id, token in settings.get("added_tokens_decoder", {}).items():
        listed[int(token_id)] = token

    spec: Spec = {}
    try:
        spec = read_json(folder / "tokenizer.json") or _from_vocab_and_merges(folder, settings)
        spec |= {"truncation": None, "padding": None}
        known = {token["id"] for token in spec.setdefault("added_tokens", [])}
        spec = _with_added_tokens(spec, [listed[token_id] for token_id in sorted(listed.keys() - known)])

        # `tokenizers` before 0.20 reads a merge only as one string.
        merges = spec["model"].get("merges")
        if merges and not _is_format_2(spec) and not any(" " in part for pair in merges for part in pair):
            spec["model"]["merges"] = [" ".join(pair) for pair in merges]
        return spec, _backend_of(spec)
    except Exception as error:  # `tokenizers` raises nothing narrower
        advice = "Give another with --tokenizer."
        if _is_format_2(spec) and not _IS_VERSION_1:
            advice = "It was saved by tokenizers 1.x, which it needs: pip install --upgrade tokenizers"
        raise UserError(f"Cannot read a tokenizer in {folder}: {error}. {advice}") from None


def _is_format_2(spec: Spec) -> bool:
    return spec.get("version") == "2.0"


def _from_vocab_and_merges(folder: Path, settings: dict[str, Any]) -> Spec:
    """GPT-2's two files hold only the model of a byte-level tokenizer."""
    if not (folder / "vocab.json").is_file() or not (folder / "merges.txt").is_file():
        raise FileNotFoundError("it has no tokenizer.json, nor vocab.json and merges.txt")
    lines = (folder / "merges.txt").read_text("utf-8").split("\n")
    merges = [line for line in lines if line and not line.startswith("#version")]
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": bool(settings.get("add_prefix_space")),
        "trim_offsets": True,
    }
    return {
        "version": "1.0",
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": read_json(folder / "vocab.json"), "merges": merges},
    }


def read_template(folder: Path, settings: dict[str, Any], choice: str) -> str:
    if choice.lower() == "chatml":
        return ""

    if choice:
        return _read_jinja(Path(choice).expanduser())
    return _templates(folder, settings).get("default", "")


def _templates(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    """A model's own, by name. As in `transformers`, any file of Jinja hides those in the settings."""
    paths = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").is_file():
        paths["default"] = folder / "chat_template.jinja"
    if paths:
        return {name: _read_jinja(path) for name, path in paths.items()}

    given = settings.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(given, list):
        return {entry["name"]: entry["template"] for entry in given}
    return given if isinstance(given, dict) else {"default": given or ""}


def _read_jinja(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the chat template ({error}). Give a Jinja file, or chatml.") from None


def _leading_ids(backend: Any) -> list[int]:
    """The ids that the tokenizer puts before a text."""
    whole = backend.encode("a").ids
    bare = backend.encode("a", add_special_tokens=False).ids
    return whole[: whole.index(bare[0])] if bare else whole


# The functions below return a changed copy of a spec, or of a part of one.


def _with_added_tokens(spec: Spec, tokens: list[dict[str, Any]]) -> Spec:
    """A token that is listed already gets the new flags, and keeps its id."""
    entries = {entry["content"]: entry for entry in spec["added_tokens"]}
    next_id = max([len(spec["model"]["vocab"])] + [entry["id"] + 1 for entry in entries.values()])
    for token in tokens:
        content = token["content"]
        flags = {flag: bool(token.get(flag)) for flag in _FLAGS}
        flags["normalized"] = token.get("normalized", not flags["special"])
        if content in entries:
            token_id = entries[content]["id"]
        else:  # if the vocabulary has it, the library gives it that id instead
            token_id = next_id
            next_id += 1
        entries[content] = {"id": token_id, "content": content, **flags}
    return spec | {"added_tokens": list(entries.values())}


def _with_tokens_renamed(spec: Spec, names: dict[str, str]) -> Spec:
    entries = []
    for entry in spec["added_tokens"]:
        if entry["content"] in names:
            entry = entry | _SPECIAL | {"content": names[entry["content"]]}
        entries.append(entry)

    vocab = spec["model"]["vocab"]
    if isinstance(vocab, dict):
        vocab = {names.get(name, name): token_id for name, token_id in vocab.items()}
    else:  # Unigram's is a list
        vocab = [[names.get(name, name), score] for name, score in vocab]
    return spec | {"added_tokens": entries, "model": spec["model"] | {"vocab": vocab}}


def _without_leading_space(spec: Spec) -> Spec:
    steps = [key for key in ("normalizer", "piece_normalizer", "pre_tokenizer") if key in spec]
    return spec | {key: unprefixed(spec[key]) for key in steps}


def unprefixed(step: Any) -> Any:
    """A normalizer's or a pre-tokenizer's JSON, without the space that it puts before a text."""
    if isinstance(step, list):
        return [unprefixed(item) for item in step]
    if not isinstance(step, dict):
        return step

    match step.get("type"):
        case "Prepend":
            return {"type": "Sequence", "normalizers": []}
        case "ByteLevel" if step.get("add_prefix_space"):
            return step | {"add_prefix_space": False}
        case "PrefixSpace":  # format 2
            return None
        case "Metaspace" if "prepend" in step:  # format 2
            return step | {"prepend": "never"}
        case "Metaspace":
            return step | {"prepend_scheme": "never", "add_prefix_space": False}
    return {key: unprefixed(value) for key, value in step.items()}


def _deleting_escapes(spec: Spec) -> Spec:
    steps = [{"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}]
    if spec.get("normalizer"):
        steps.append(spec["normalizer"])
    # A token that is matched after the normalizer would be found again once ESCAPE is gone.
    tokens = [token | {"normalized": False} for token in spec["added_tokens"]]
    return spec | {"normalizer": {"type": "Sequence", "normalizers": steps}, "added_tokens": tokens}


def _prefix_only(tok: Tokenizer) -> dict[str, Any]:
    """A post-processor that puts the tokenizer's prefix before a text, and nothing after it."""
    if _is_format_2(tok.spec):
        single: list[Any] = [{"ids": [token_id], "type_id": 0} for token_id in tok.prefix]
        single.append({"seq": "A", "type_id": 0})
        return {"type": "TemplateProcessing", "single": single, "pair": [*single, {"seq": "B", "type_id": 1}]}

    single = []
    special = {}
    for token_id in tok.prefix:
        token = tok.backend.id_to_token(token_id)
        single.append({"SpecialToken": {"id": token, "type_id": 0}})
        special[token] = {"id": token, "ids": [token_id], "tokens": [token]}
    single.append({"Sequence": {"id": "A", "type_id": 0}})
    pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}
