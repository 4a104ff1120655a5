"""--dataset_name against the `datasets` library and a stand-in hub, and limits on the examples."""

import re
import shutil
from functools import partial
from pathlib import Path

import pytest

import stand_in_hub
import tiny
from extras.sources import named_data, remote
from stand_in_hub import jsonl
from support import UserError
from support.options import Options
from support.rows.corpus import Selection

CARD = """---
license: mit
configs:
- config_name: small
  default: true
  data_files:
  - {split: train_sft, path: [a/*.jsonl, 'b/**']}
  - {split: test_sft, path: ./c/one.jsonl}
- {config_name: plain, data_files: 'a/*'}
- {config_name: folder, data_dir: c}
---
# A card
"""
OF_THE_CARD = "README.md a/x.jsonl a/deep/y.jsonl b/deep/z.jsonl c/one.jsonl c/train.jsonl c/dev.jsonl"


def folder_with(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(CARD if name == "README.md" else '{"text": "a"}\n')
    return str(folder)


def located(name, **options):
    return Selection(*named_data.locate(Options(dataset_name=(name,), **options)))


@pytest.mark.parametrize(
    ("names", "config"),
    [
        ("train.jsonl test.jsonl valid.jsonl notes.txt", ""),
        ("a.jsonl b/c.json .hidden.jsonl __MACOSX/a.jsonl notes.txt", ""),
        ("my_train2.jsonl my-eval.jsonl contest.jsonl pretrain.jsonl", ""),
        ("train/a.jsonl train/b.jsonl x/dev_set/b.jsonl other.jsonl", ""),
        ("helpful/train.jsonl helpful/test.jsonl harmless/train.jsonl red/attempts.jsonl", ""),
        ("data/train_sft-00000-of-00002.jsonl data/train_sft-00001-of-00002-ab.jsonl data/x-00000-of-00001.jsonl", ""),
        ("train.csv train.jsonl test.csv test.jsonl", ""),
        (OF_THE_CARD, ""),
        (OF_THE_CARD, "plain"),
        (OF_THE_CARD, "folder"),
    ],
)
def test_splits_have_the_files_that_datasets_gives_them(tmp_path, monkeypatch, names, config):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    folder = folder_with(tmp_path / "set", names)
    theirs = datasets.load_dataset_builder(folder, config or None, cache_dir=tmp_path / "cache").config.data_files
    for split, files in theirs.items():
        [ours] = located(folder, dataset_config=config, dataset_train_split=str(split)).training
        assert [file.path for file in ours.files] == list(map(Path, files))
    with pytest.raises(UserError, match="has no split 'absent'") as raised:
        located(folder, dataset_config=config, dataset_train_split="absent")
    assert set(re.findall(r"\w+", str(raised.value).partition("one of:")[2])) == set(map(str, theirs))


def test_a_folder_from_save_to_disk(tmp_path):
    import datasets

    splits = {name: datasets.Dataset.from_list([{"text": name}]) for name in ("train_sft", "train_gen")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    [split] = located(str(tmp_path), dataset_train_split="train_gen").training
    assert [file.path.parent.name for file in split.files] == ["train_gen"]

    shutil.copy(split.files[0].path, tmp_path / "train_gen" / "data-00001-of-00002.arrow")
    [again] = located(str(tmp_path), dataset_train_split="train_gen").training
    assert [file.path for file in again.files] == [split.files[0].path]


def test_documents_do_not_outvote_the_rows(tmp_path):
    [split] = located(folder_with(tmp_path, "data.jsonl a.md training.md requirements.txt")).training
    assert [file.path.name for file in split.files] == ["data.jsonl"]


def test_a_cards_setting_that_changes_the_rows_is_refused(tmp_path):
    folder = folder_with(tmp_path, "train.csv")
    (tmp_path / "README.md").write_text("---\nconfigs:\n- {config_name: default, sep: ';', nrows: 5}\n---\n")
    with pytest.raises(UserError, match="sets nrows"):
        located(folder)


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (OF_THE_CARD, {"dataset_config": "big"}, "one of: small, plain, folder"),
        ("train.jsonl", {"dataset_config": "big"}, "Leave out --dataset_config"),
        ("train.jsonl", {"dataset_train_split": "train[:5%]"}, "--max_train_samples"),
        ("train.jsonl", {"dataset_test_split": ("test",)}, "no split 'test'"),
        ("loader.py", {}, "script is never run"),
        ("data.jsonl Test.jsonl", {}, "several splits"),
        ("train/a.jsonl train/holdout.jsonl", {}, "several splits"),
        ("a.csv b.csv data.jsonl", {}, "two formats"),
        ("a.txt b.txt data.jsonl", {}, "two formats"),
        ("training_log.txt data.jsonl", {}, "plain text"),
    ],
)
def test_a_data_set_that_lacks_what_is_asked_for(tmp_path, names, options, message):
    with pytest.raises(UserError, match=re.escape(message)):
        located(folder_with(tmp_path, names), **options)


def test_a_file_is_the_training_split_and_files_in_no_split_are_named(tmp_path, capsys):
    folder = folder_with(tmp_path, "train.jsonl more.jsonl")
    named = located(f"{folder}/more.jsonl", dataset_test_split=("test", "none"))
    assert [file.path.name for file in named.training[0].files] == ["more.jsonl"] and not named.evaluation
    assert "no test split to evaluate on" in capsys.readouterr().err
    assert "not read: more.jsonl" in located(folder).training[0].files[0].notes[0]


class PagedTree(stand_in_hub.Handler):
    """Lists a data set one file a page, with `siblings` cut short. `server.faults` has a status for a path's end."""

    def do_GET(self):
        hub = self.server
        path, _, query = self.path.partition("?")
        for ending, status in hub.faults.items():
            if path.endswith(ending):
                return self.reply({}, status)
        tree = re.fullmatch(r"/api/datasets/(.+)/tree/\w{40}", path)
        if not tree:
            return super().do_GET()

        names = list(hub.data_sets[tree[1]])
        page = int(query.removeprefix("page=")) if query.startswith("page=") else 0
        more = {"Link": f'<{hub.url}{path}?page={page + 1}>; rel="next"'} if page + 1 < len(names) else {}
        self.reply([{"type": "file", "path": names[page], "size": 1, "oid": "a" * 40}], **more)

    do_HEAD = do_GET

    def reply(self, body, *args, **headers):
        if self.path.startswith("/api/datasets/") and "siblings" in body:
            del body["siblings"][1:]
        super().reply(body, *args, **headers)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with stand_in_hub.serving(monkeypatch, tmp_path / "home") as hub:
        hub.RequestHandlerClass, hub.faults = PagedTree, {}
        yield hub


def without_retries(arguments):
    remote.WAITS = (0,)
    stand_in_hub.with_arguments(arguments)


def test_a_hub_data_set_is_its_whole_tree_or_an_error_that_names_the_cause(hub, tmp_path, monkeypatch, llama):
    hub.data_sets["me/set"] = {f"{name}.jsonl": jsonl(tiny.make_rows(2)) for name in ("train1", "train2", "test")}
    command = ["--model", llama, "--cache_dir", tmp_path / "cache", "--dataset_name", "me/set"]
    assert "4 read" in stand_in_hub.run("data", command)

    hub.faults = {"test.jsonl": 403}
    assert "refuses access (403)" in stand_in_hub.run("data", [*command, "--do_eval"], status=2)
    hub.faults = {"me/set": 503}
    down = tiny.run("data", before=partial(without_retries, list(map(str, command))), status=2).output
    assert "503" in down and "set HF_HUB_OFFLINE=1" in down

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "test.jsonl: it is not in the cache" in stand_in_hub.run("data", [*command, "--do_eval"], status=2)


def test_only_the_splits_in_use_are_fetched_and_they_serve_offline(hub, tmp_path, monkeypatch, llama):
    rows = tiny.make_rows(9)
    files = hub.data_sets["me/set"] = {"train.jsonl": jsonl(rows[:5]), "test.jsonl": jsonl(rows[5:])}
    command = ["--model", llama, "--cache_dir", tmp_path / "cache", "--dataset_name"]
    assert "5 read" in stand_in_hub.run("data", [*command, "me/set"], ranks=2)
    assert not [path for path in hub.requests if "test.jsonl" in path]

    files["train.jsonl"] = jsonl(rows[:3])
    assert "3 read" in stand_in_hub.run("data", [*command, "me/set"])
    assert "no file, folder or hub data set me/other" in stand_in_hub.run("data", [*command, "me/other"], status=2)
    assert "v2: RevisionNotFoundError" in stand_in_hub.run("data", [*command, "me/set@v2"], status=2)

    hub.requests.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "3 read" in stand_in_hub.run("data", [*command, "me/set"]) and not hub.requests


def prepared(llama, **settings):
    import data
    from support import command_line, hub

    options = command_line.parse(tiny.flags({"model": llama} | settings))
    origin = hub.locate(options, weights=False)
    return data.prepare(hub.options_for(options, origin), origin)


def ids_in(dataset):
    return [[one.ids.tolist() for one in example.sequences] for example in dataset.take(range(len(dataset)))]


@pytest.mark.parametrize("kind", ["rows", "documents", "one text"])
@pytest.mark.parametrize("most", [1, 3, 999])
def test_a_limit_keeps_the_first_examples_of_what_there_would_be(tmp_path, llama, rows, kind, most):
    texts = [row["prompt"] for row in tiny.make_rows(30)]
    settings = {"data": rows, "val_size": 5}
    if kind != "rows":
        documents = [{"text": text} for text in (texts if kind == "documents" else ["".join(texts)])]
        settings |= {"data": tiny.write_rows(tmp_path / "text.jsonl", documents), "max_seq_length": 16}
    whole = prepared(llama, **settings)
    cut = prepared(llama, max_train_samples=most, max_eval_samples=most, **settings)
    assert ids_in(cut.dataset) == ids_in(whole.dataset)[:most]
    assert ids_in(cut.held_out[0]) == ids_in(whole.held_out[0])[:most]


def test_each_source_gives_its_share_of_a_limit(tmp_path, llama, rows, capsys):
    other = tiny.write_rows(tmp_path / "other.jsonl", tiny.make_rows(7, seed=1))
    dataset = prepared(llama, data=[rows, other], max_train_samples=6).dataset
    assert [source.kept.tolist() for source in dataset.sources] == [[0, 1, 2, 3], [0, 1]]
    assert "left out by --max_train_samples: 10" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("pattern", "message"), [("train-*", "train has train-1.jsonl.bz2"), ("[train-0.jsonl, gone.jsonl]", "gone.jsonl")]
)
def test_a_split_loses_no_file_in_silence(tmp_path, pattern, message):
    (tmp_path / "README.md").write_text(f"---\nconfigs:\n- config_name: default\n  data_files: {pattern}\n---\n")
    for name in ("train-0.jsonl", "train-1.jsonl.bz2"):
        (tmp_path / name).write_text('{"text": "a"}')
    with pytest.raises(UserError, match=message):
        located(str(tmp_path))
