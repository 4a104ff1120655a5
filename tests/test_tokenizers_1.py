"""`tokenizers` 1.x against 0.2x. `transformers` pins the older, so the newer runs in other processes."""

import json
import os
import pickle
import subprocess
import sys
from functools import partial

import pytest
import torch
from transformers import AutoTokenizer

import tiny
from chats import CHATS, RAW, SIMPLE, bot, user
from support import UserError
from tiny_tokenizers import STYLES, hub_folder, load, write_tokenizer

pytestmark = pytest.mark.slow  # they install another version with pip

ROWS = [(row, options) for row, options, _ in RAW + CHATS]
ROWS += [([user("a </s> <e> é\n 12"), bot(" <new>b<|im_end|> 日本")], {}), ({"input_ids": [5, 6, 7]}, {})]
ADDED = ("<new>", "<newer>", "sunset")  # a reserved slot, the next id, and a word that the vocabulary has


@pytest.fixture(scope="session")
def version_1(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder, "tokenizers>=1,<2"]
    subprocess.run(install, check=True)
    return folder


def under(version, function, *arguments):
    """The result of a function of tiny.py, in a process that has this version."""
    code = "import pickle, sys; sys.stdout.buffer.write(pickle.dumps(pickle.load(sys.stdin.buffer)()))"
    path = os.pathsep.join(map(str, [version, tiny.ROOT, tiny.ROOT / "tests"]))
    command, job = (
        [sys.executable, "-W", "error::DeprecationWarning:support.rows.tokenizer", "-c", code],
        partial(function, *arguments),
    )
    done = subprocess.run(command, input=pickle.dumps(job), env=os.environ | {"PYTHONPATH": path}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


@pytest.mark.parametrize("published", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_every_row_shape_gets_the_same_ids_and_the_same_export(tmp_path, version_1, published):
    settings = {"special": ["<e>", "<unused1>"], "wrap": "<s> $A </s>", "chat_template": SIMPLE}
    folders = [write_tokenizer(tmp_path / style, style, **settings) for style in STYLES]
    folders += [hub_folder(published), tmp_path / "two files"]
    folders[-1].mkdir()
    load(folders[0]).backend.model.save(str(folders[-1]))
    (folders[-1] / "config.json").write_text('{"model_type": "qwen2"}')

    version, theirs = under(version_1, tiny.encodings, folders, ROWS, ADDED, tmp_path / "new")
    _, ours = tiny.encodings(folders, ROWS, ADDED, tmp_path / "old")
    assert version.startswith("1.") and theirs == ours
    assert all(ours[0]) and all(ours[-1])  # no row is dropped where every character has a token
    for number, folder in enumerate(folders):
        new, old = (tmp_path / side / str(number) for side in ("new", "old"))
        assert (new / "tokenizer.json").read_bytes() == (old / "tokenizer.json").read_bytes()
        text = "the sunset<newer> <new>"
        assert AutoTokenizer.from_pretrained(new).encode(text) == load(folder, add_special_tokens=ADDED).encode(text)


def test_a_file_saved_by_version_1_needs_it_and_gives_the_same_ids(tmp_path, version_1):
    settings = {"special": ["<e>"], "wrap": "<s> $A </s>", "chat_template": SIMPLE}
    folders = [write_tokenizer(tmp_path / style, style, **settings) for style in STYLES]
    _, wanted = tiny.encodings(folders, ROWS, ADDED, tmp_path / "old")
    under(version_1, tiny.save_again, folders)
    assert json.loads((folders[0] / "tokenizer.json").read_text())["version"] == "2.0"
    assert under(version_1, tiny.encodings, folders, ROWS, ADDED, tmp_path / "new")[1] == wanted
    with pytest.raises(UserError, match="saved by tokenizers 1.x"):
        load(folders[0])


def test_a_run_resumes_across_versions(tmp_path, version_1, llama):
    chats = [[user(row["prompt"]), bot("<new>" + row["completion"])] for row in tiny.make_rows(6)]
    recipe = {"model": llama, "data": tiny.write_rows(tmp_path / "chats.jsonl", chats), "add_special_tokens": "<new>"}
    recipe |= {"batch_size": 2, "save_steps": 1, "save_total_limit": 0, "learning_rate": 1e-3}
    newer = {"before": partial(tiny.import_from, version_1), "cache_dir": tmp_path / "cache"}
    tiny.train(output_dir=tmp_path / "old", **recipe)
    tiny.train(output_dir=tmp_path / "new", resume_from_checkpoint=tmp_path / "old/checkpoint-1", **recipe, **newer)
    tiny.train(output_dir=tmp_path / "back", resume_from_checkpoint=tmp_path / "new/checkpoint-2", **recipe)

    assert json.loads((tmp_path / "new/run.json").read_text())["versions"]["tokenizers"].startswith("1.")
    for name in ("new", "back"):
        torch.testing.assert_close(tiny.weights_in(tmp_path / name), tiny.weights_in(tmp_path / "old"), atol=0, rtol=0)
    assert AutoTokenizer.from_pretrained(tmp_path / "new").encode("<new>") == [tiny.VOCAB]
