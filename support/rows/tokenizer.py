"""A model's tokenizer: tokenizer.json, plus the special tokens and the chat template that are kept beside it.

`tokenizers` 0.2x and 1.x encode alike, but 1.x saves a format that 0.2x, and so `transformers`, cannot read. So every
change is made to the file's own JSON, the *spec*, and that is what the export gets. The library only encodes and
decodes, and `_IS_VERSION_1` marks all that differs between its two versions.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers

from support import UserError, extra, read_json, write_json
from support.options import Options, template_kwargs
from support.rows.messages import read_tools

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
ESCAPE = "\ufdd0\ufdd1"  # Unicode noncharacters. Put inside a token's spelling, they keep it plain text

# Settings that the export leaves out. They would make `transformers` rebuild or cut what tokenizer.json has settled, or
# they name code, files and tokens that may no longer be there. All the others are kept.
_STALE = re.compile(
    r"add_(bos_token|eos_token|prefix_space)|legacy|from_slow|split_special_tokens|max_length|stride|truncation_strategy"
    r"|pad_to_multiple_of|added_tokens_decoder|additional_special_tokens|chat_template|auto_map|backend|is_local"
    r"|local_files_only|_?name_or_path|.*_file"
)
_IS_VERSION_1 = hasattr(tokenizers.Tokenizer, "compile")
_LIKE_AN_END = re.compile(
    r"(end|begin|start).?of.?(text|turn|sentence)|im_(start|end)|\b(eo[stm]|bos|end)(_id)?\b|</?s>"
)
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")  # of an added token


class Tokenizer:
    def __init__(self, spec: Spec, settings: dict[str, Any]) -> None:
        self.settings = {key: value for key, value in settings.items() if not _STALE.fullmatch(key)}
        self.named: dict[str, str] = {}  # "eos_token" and its kin, as templates and tokenizer_config.json name them
        self.template = ""
        self.other_templates: dict[str, str] = {}  # by name, beside the default one
        self.template_kwargs: dict[str, Any] = {}
        self.pieces = b""  # SentencePiece's tokenizer.model, which is only passed on
        self.reuse_reserved = True
        self.own: set[str] = set()  # the tokens that the user added
        self.new_ids: list[int] = []  # their embedding rows are yet to be initialised
        self.rows_wanted = 0  # by the tokens that were asked for. Its own may lie past the embedding, and never be used
        self.build(spec)

    def build(self, spec: Spec) -> None:
        self.backend = _backend_of(spec)
        self.memo: dict[Any, Any] = {}  # whatever is derived from the vocabulary or the template

        # The library numbers added tokens by itself, so its ids count, and not the file's.
        by_id = self.backend.added_tokens if _IS_VERSION_1 else self.backend.get_added_tokens_decoder()
        entries = []
        for token_id, token in sorted(by_id.items()):
            entries.append({"id": token_id, "content": token.content} | {flag: getattr(token, flag) for flag in _FLAGS})
        self.spec = spec | {"added_tokens": entries}
        self.added = {entry["content"]: entry["id"] for entry in entries}
        self.special = {entry["content"]: entry["id"] for entry in entries if entry["special"]}
        self.size = max(self.backend.get_vocab().values()) + 1

        whole = self.backend.encode("a").ids
        bare = self.backend.encode("a", add_special_tokens=False).ids
        self.prefix: list[int] = whole[: whole.index(bare[0])] if bare else whole  # BOS, if the tokenizer adds it

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the backend and the memo, which another process builds for itself."""
        return vars(self) | {"backend": None, "memo": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.build(self.spec)

    @property
    def eos_token(self) -> str:
        return self.named["eos_token"]

    @property
    def eos_id(self) -> int:
        return self.added[self.named["eos_token"]]

    @property
    def pad_id(self) -> int:
        return self.added[self.named["pad_token"]]

    @property
    def other_named(self) -> dict[str, str]:
        """The other tokens that a template may write, such as `mask_token`."""
        more = self.settings.get("extra_special_tokens")
        tokens = self.settings | (more if isinstance(more, dict) else {})
        spellings = {name: spelling_of(token) for name, token in tokens.items() if name.endswith("_token")}
        return {name: token for name, token in spellings.items() if isinstance(token, str) and name not in NAMES}

    @property
    def boundaries(self) -> set[str]:
        """The tokens that start or end a text or a turn. Inside a user's text, their spellings stay text."""
        if "boundaries" not in self.memo:
            self.memo["boundaries"] = {*self.named.values(), *filter(_LIKE_AN_END.search, self.special)}
        return self.memo["boundaries"]

    def encode(self, text: str) -> list[int]:
        """Return the ids of a prompt, with BOS once if the tokenizer adds one."""
        return self.with_bos(self.encode_parts([text])[0])

    def with_bos(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self.prefix)] == self.prefix else self.prefix + ids

    def encode_parts(self, texts: list[str], joined: bool = False, escaped: bool = False) -> list[list[int]]:
        """Return the ids of each text, with no BOS.

        `joined` is for text that continues other text, and so must not be given a leading space.
        `escaped` deletes ESCAPE after the added tokens have been matched, so a token that it broke up stays text.
        """
        if (joined, escaped) not in self.memo:
            spec = _without_leading_space(self.spec) if joined else self.spec
            spec = _deleting_escapes(spec) if escaped else spec
            self.memo[joined, escaped] = self.backend if spec == self.spec else _backend_of(spec)
        backend = self.memo[joined, escaped]
        encode = backend.encode_batch if _IS_VERSION_1 else backend.encode_batch_fast  # neither computes offsets
        return [encoding.ids for encoding in encode(texts, add_special_tokens=False)]

    def decode(self, ids: Iterable[int], after: Iterable[int] = ()) -> str:
        """Return the text. Alone a continuation may lose its first space, so `after` takes the ids that it follows."""
        before = list(map(int, after))
        whole = self.backend.decode(before + list(map(int, ids)), skip_special_tokens=False)
        return whole.removeprefix(self.backend.decode(before, skip_special_tokens=False))

    def plain_text(self, ids: Iterable[int]) -> str:
        """Return the text without its special tokens."""
        return self.backend.decode(list(map(int, ids)), skip_special_tokens=True)

    def add(self, tokens: list[str], special: bool = True) -> None:
        """Make each string one token. A new one takes a reserved slot, or else the next id."""
        if any(not token.strip() for token in tokens):
            raise UserError("An added token cannot be empty, or only whitespace.")
        present = self.special if special else self.added
        wanted = [token for token in dict.fromkeys(tokens) if token not in present]
        new = [token for token in wanted if self.backend.token_to_id(token) is None]

        if wanted:
            names = [*self.named.values(), *self.other_named.values(), *tokens, self.decode(self.new_ids)]
            in_use = " ".join([self.template, *self.other_templates.values(), *names])
            slots = [name for name in self.added if RESERVED.fullmatch(name) and name not in in_use]
            spec = _with_tokens_renamed(self.spec, dict(zip(slots, new)) if self.reuse_reserved else {})
            entries = [{"content": token, "normalized": False, "special": special} for token in wanted]
            self.build(_with_added_tokens(spec, entries))

        self.new_ids = sorted({*self.new_ids, *map(self.backend.token_to_id, new)})
        self.rows_wanted = max([self.rows_wanted] + [self.added[token] + 1 for token in tokens])
        self.memo.clear()

    def use_chatml(self) -> None:
        # Models that are trained with a BOS need it, and `apply_chat_template` adds none of its own.
        bos = "".join(map(self.backend.id_to_token, self.prefix))
        self.template = "{{ " + json.dumps(bos) + " }}" + CHATML if bos else CHATML
        self.other_templates = {}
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
        # With this list, `transformers` reads no special_tokens_map.json or added_tokens.json that lies beside it.
        settings["added_tokens_decoder"] = {entry.pop("id"): entry for entry in map(dict, self.spec["added_tokens"])}
        if self.pieces:  # llama.cpp converts from this file, and then takes the added tokens from the settings
            (folder / "tokenizer.model").write_bytes(self.pieces)

        templates = {"default": self.template} | self.other_templates
        if self.template_kwargs.get("tools"):  # every chat had tools, and so was given their template
            templates["default"] = templates.get("tool_use", self.template)
        templates = {name: self._with_defaults(text) for name, text in templates.items() if text}
        if self.other_templates:  # a chat_template.jinja would hide them
            settings["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
        elif self.template:  # older readers look in the settings, and newer ones in the file
            settings["chat_template"] = templates["default"]
            (folder / "chat_template.jinja").write_text(templates["default"], encoding="utf-8", newline="")
        write_json(folder / "tokenizer_config.json", settings)

    def _with_defaults(self, template: str) -> str:
        """Write --chat_template_kwargs into a template, so that every reader of the export renders what was trained."""
        lines = ""
        for name, value in self.template_kwargs.items():
            if name.isidentifier() and name in template:
                value = read_tools(value) if name == "tools" else value
                # `transformers` always passes the named tokens, and passes absent tools and documents as none.
                is_unset = "true" if name in self.named else f"{name} is not defined or {name} is none"
                lines += f"{{% if {is_unset} %}}{{% set {name} = {value!r} %}}{{% endif %}}\n"
        return lines + template.removeprefix(lines)


def _backend_of(spec: Spec) -> Any:
    if _IS_VERSION_1 and os.environ.get("TOKENIZERS_PARALLELISM") == "false":  # which only 0.2x reads by itself
        tokenizers.set_max_threads(1)  # type: ignore[attr-defined]
    backend: Any = tokenizers.Tokenizer.from_str(json.dumps(spec))
    return backend.compile() if _IS_VERSION_1 else backend


def load(folder: Path, config: dict[str, Any], options: Options) -> Tokenizer:
    """Read a folder's tokenizer, and add the tokens that the options ask for. `config` is the model's config.json."""
    if isinstance(config.get("text_config"), dict):  # a model that also sees or hears
        ids = {key: value for key, value in config.items() if key.endswith("_token_id") and value is not None}
        config = config["text_config"] | ids
    settings = read_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # only then does `transformers` read the two older files, and they win
        settings |= read_json(folder / "special_tokens_map.json")
        added = read_json(folder / "added_tokens.json")
        special = _listed_as_special(settings)
        settings["added_tokens_decoder"] = {
            added[name]: {"content": name, "special": name in special} for name in added
        }
    tok = _read(folder, settings)
    tok.other_templates = _read_templates(folder, settings, options.chat_template)
    tok.template = tok.other_templates.pop("default", "")
    tok.template_kwargs = template_kwargs(options)
    if (folder / "tokenizer.model").is_file():
        tok.pieces = (folder / "tokenizer.model").read_bytes()

    named = tok.named = _named_tokens(settings, config, tok.backend)
    named["eos_token"] = options.eot or named.get("eos_token", END)
    usual_pad = named["eos_token"] if tok.backend.token_to_id(END) is None else END
    named["pad_token"] = options.pad or named.get("pad_token", usual_pad)

    for token in set(options.add_special_tokens) & set(options.add_tokens):
        raise UserError(f"{token} is in both --add_special_tokens and --add_tokens. Leave it out of one.")
    tok.own = {*options.add_special_tokens, *options.add_tokens}
    tok.reuse_reserved = options.reuse_reserved_tokens
    tok.new_ids = list(range(config.get("vocab_size", tok.size), tok.size))
    missing = [token for token in named.values() if tok.backend.token_to_id(token) is None]
    tok.add([*named.values(), *options.add_special_tokens])
    tok.add(list(options.add_tokens), special=False)
    asked = filter(None, [options.eot, options.pad, *tok.own, *missing])
    tok.rows_wanted = max((tok.added[token] + 1 for token in asked), default=0)
    if options.chat_template.lower() == "chatml":
        tok.use_chatml()

    # Some tokenizers append an end token to every text, which no prompt should have.
    if len(tok.backend.encode("").ids) > len(tok.prefix):
        prefix = [(tok.backend.id_to_token(token_id), token_id) for token_id in tok.prefix]
        tok.build(tok.spec | {"post_processor": _old("A tokenizer that appends a token").prefix_only(tok.spec, prefix)})
    return tok


def _old(purpose: str) -> Any:
    return extra("extras.sources.old_tokenizers", purpose)


def _listed_as_special(settings: dict[str, Any]) -> list[str]:
    tokens = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    return list(map(spelling_of, tokens.values() if isinstance(tokens, dict) else tokens))


def _read(folder: Path, settings: dict[str, Any]) -> Tokenizer:
    """Read tokenizer.json, with the tokens that the files beside it add, and with no truncation or padding."""
    listed = {int(token_id): token for token_id, token in settings["added_tokens_decoder"].items()}
    spec: Spec = {}
    try:
        spec = read_json(folder / "tokenizer.json")
        if not spec and not (folder / "merges.txt").is_file():
            raise FileNotFoundError("it has no tokenizer.json, nor vocab.json and merges.txt")
        spec = spec or _old("A folder with no tokenizer.json").read(folder, settings)
        spec |= {"truncation": None, "padding": None}
        known = {token["id"] for token in spec.setdefault("added_tokens", [])}
        spec = _with_added_tokens(spec, [listed[token_id] for token_id in sorted(listed.keys() - known)])
        present = {token["content"] for token in spec["added_tokens"]}
        absent = [token for token in _listed_as_special(settings) if token not in present]
        spec = _with_added_tokens(spec, [{"content": token, "special": True} for token in absent])

        # `tokenizers` before 0.20 reads a merge only as one string.
        merges = spec["model"].get("merges")
        if merges and not is_format_2(spec) and not any(" " in part for pair in merges for part in pair):
            spec["model"]["merges"] = [" ".join(pair) for pair in merges]
        return Tokenizer(spec, settings)
    except Exception as error:  # `tokenizers` raises nothing narrower
        advice = "Give another with --tokenizer."
        if is_format_2(spec) and not _IS_VERSION_1:
            advice = "It was saved by tokenizers 1.x, which it needs: pip install --upgrade tokenizers"
        raise UserError(f"Cannot read a tokenizer in {folder}: {error}. {advice}") from None


def is_format_2(spec: Spec) -> bool:
    return spec.get("version") == "2.0"


def _named_tokens(settings: dict[str, Any], config: dict[str, Any], backend: Any) -> dict[str, str]:
    """Return BOS, EOS and their kin, as the tokenizer's settings spell them or else by their ids in the config."""
    named = {}
    for name in NAMES:
        token = spelling_of(settings.get(name))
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


def spelling_of(token: Any) -> Any:
    """Return a token of the settings, where it is a string or an object with its flags."""
    return token.get("content") if isinstance(token, dict) else token


def _read_templates(folder: Path, settings: dict[str, Any], choice: str) -> dict[str, str]:
    """Return the chat templates by name. As in `transformers`, any file of Jinja hides those in the settings."""
    if choice.lower() == "chatml":
        return {}
    paths = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").is_file():
        paths["default"] = folder / "chat_template.jinja"
    if choice:
        paths = {"default": Path(choice).expanduser()}
    if paths:
        try:
            return {name: path.read_text("utf-8-sig") for name, path in paths.items()}
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read the chat template ({error}). Give a Jinja file, or chatml.") from None

    given = settings.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(given, list):
        return {entry["name"]: entry["template"] for entry in given}
    return dict(given) if isinstance(given, dict) else {"default": given or ""}


# The functions below return a changed copy of a spec, or of a part of one.


def _with_added_tokens(spec: Spec, tokens: list[dict[str, Any]]) -> Spec:
    """List the tokens as added. One that is listed already gets the new flags, and keeps its id."""
    entries = {entry["content"]: entry for entry in spec["added_tokens"]}
    next_id = max([len(spec["model"]["vocab"])] + [entry["id"] + 1 for entry in entries.values()])
    for token in tokens:
        content = token["content"]
        if content not in entries:  # if the vocabulary has it, the library gives it that id instead
            entries[content] = {"id": next_id, "content": content}
            next_id += 1
        flags = {flag: bool(token.get(flag)) for flag in _FLAGS}
        flags["normalized"] = token.get("normalized", not flags["special"])
        entries[content] = entries[content] | flags
    return spec | {"added_tokens": list(entries.values())}


def _with_tokens_renamed(spec: Spec, names: dict[str, str]) -> Spec:
    entries = [entry | {"content": names.get(entry["content"], entry["content"])} for entry in spec["added_tokens"]]
    vocab = spec["model"]["vocab"]
    if isinstance(vocab, dict):
        vocab = {names.get(name, name): token_id for name, token_id in vocab.items()}
    else:  # Unigram's is a list
        vocab = [[names.get(name, name), score] for name, score in vocab]
    return spec | {"added_tokens": entries, "model": spec["model"] | {"vocab": vocab}}


def _without_leading_space(spec: Spec) -> Spec:
    steps = [key for key in ("normalizer", "piece_normalizer", "pre_tokenizer") if key in spec]
    return spec | {key: _unprefixed(spec[key]) for key in steps}


def _unprefixed(step: Any) -> Any:
    """Return a normalizer's or a pre-tokenizer's JSON without the space that it puts before a text."""
    match step:
        case {"type": "Prepend"}:
            return {"type": "Sequence", "normalizers": []}
        case {"type": "ByteLevel", "add_prefix_space": True}:
            return step | {"add_prefix_space": False}
        case {"type": "PrefixSpace"}:  # format 2
            return None
        case {"type": "Metaspace", "prepend": _}:  # format 2
            return step | {"prepend": "never"}
        case {"type": "Metaspace"}:
            return step | {"prepend_scheme": "never", "add_prefix_space": False}
        case dict():
            return {key: _unprefixed(value) for key, value in step.items()}
        case list():
            return [_unprefixed(item) for item in step]
    return step


def _deleting_escapes(spec: Spec) -> Spec:
    steps = [{"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}]
    if spec.get("normalizer"):
        steps.append(spec["normalizer"])
    # A token that is matched after the normalizer would be found again once ESCAPE is gone.
    tokens = [token | {"normalized": False} for token in spec["added_tokens"]]
    return spec | {"normalizer": {"type": "Sequence", "normalizers": steps}, "added_tokens": tokens}
