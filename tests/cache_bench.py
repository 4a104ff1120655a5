"""A folder with a tokenizer, a cache and rows, for the tests of preparing data."""

import json
from dataclasses import replace
from pathlib import Path

import tokenizers

from support.options import Options
from support.rows import cache, shapes, sources, tokenizer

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
        return sorted(self.folder.glob("cache/prepared/*/arrays"))

    def temporaries(self):
        return sorted(self.folder.glob("cache/prepared/*/.partial*"))


def prepare(folder, name="a.jsonl", **options):
    from support.rows import corpus  # it imports torch, which the processes that tests start can do without

    options = replace(
        Options(data=(str(folder / name),), cache_dir=str(folder / "cache"), max_seq_length=64), **options
    )
    [source] = corpus.choose_sources(options, tokenizer.load(folder, {}, options), None, None).training
    return source.prepared


def prepare_pairs(folder, name="a.jsonl"):
    """Prepare rows like PAIRS as `prepare` does, but with no import of torch."""
    options = Options(cache_dir=f"{folder}/cache", max_seq_length=64)
    files = sources.locate(f"{folder}/{name}", Path(options.cache_dir))
    shape = shapes.find_shape(PAIRS[0], options)
    return cache.prepare(files, shape, tokenizer.load(Path(folder), {}, options), options)
