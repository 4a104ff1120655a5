"""A folder with a tokenizer, a cache and rows, for the tests of preparing data."""

import json
from dataclasses import replace
from pathlib import Path

import tokenizers

from support.options import Options
from support.rows import cache, sources, tokenizer

END, ROOT = "<|endoftext|>", Path(__file__).resolve().parent.parent
TEXT = "The quick brown fox, aged 12, jumps  over\nthe lazy dog's café.\n\n"
PAIRS = [{"prompt": f"The fox {number}", "completion": " jumps over"} for number in range(20)]


class Bench:
    """A folder with a tiny tokenizer, a cache, and the data of one test."""

    def __init__(self, folder):
        self.folder, self.oracle = folder, tokenizers.ByteLevelBPETokenizer()
        self.oracle.train_from_iterator([TEXT] * 2, 300, special_tokens=[END, "<pad>"], show_progress=False)
        self.oracle.save(str(folder / "tokenizer.json"))

    def ids(self, text):
        return self.oracle.encode(text).ids

    def write(self, content, name="a.jsonl"):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else bytes(content))

    def prepare(self, content=None, name="a.jsonl", **options):
        if content is not None:
            self.write(content, name)
        return prepare(self.folder, name, **options)

    def caches(self):
        return sorted(path.name for path in (self.folder / "cache" / "prepared").iterdir() if path.is_dir())


def prepare(folder, name="a.jsonl", **options):
    options = replace(Options(cache_dir=str(folder / "cache"), max_seq_length=64), **options)
    tok, files = tokenizer.load(folder, {}, options), sources.locate(str(folder / name), folder)
    return cache.prepare(files, cache.source_shape(files, options, tok.eos_token), tok, options)
