"""--push_to_hub, against a stand-in for the hub."""

import json
import os
import re
import shutil

import pytest

import stand_in_hub
import tiny


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with stand_in_hub.serving(monkeypatch, tmp_path / "home") as hub:
        yield hub


@pytest.fixture
def push(hub, llama, rows):
    def train(out, *more, model=llama, **how):
        command = ["--model", model, "--data", rows, "--output_dir", out, "--precision", "fp32", "--push_to_hub"]
        return stand_in_hub.run("train", [*command, *more], **how)

    return train


def downloaded(files, folder):
    for name, body in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(body)
    return folder


def test_a_failed_upload_loses_nothing_and_the_same_command_sends_only_the_model(hub, push, tmp_path):
    out = tmp_path / "out"
    flags = ["--lora_rank", 2, "--save_steps", 1, "--hub_model_id", "team/tuned"]
    hub.is_read_only = True
    assert push(out, *flags, ranks=2, status=2).count(f"The model is safe in {out}") == 1

    hub.is_read_only = False
    (out / "adapter" / "notes.txt").write_text("mine")
    assert "has finished already" in push(out, *flags)
    sent = hub.models["team/tuned"]
    assert not [name for name in sent if re.search(r"checkpoint|run\.json|metrics|notes", name)]
    for name in ("adapter/adapter_model.safetensors", "adapter/source.json", "tokenizer.json", "config.json"):
        assert sent[name] == (out / name).read_bytes()
    assert tiny.oracle(downloaded(sent, tmp_path / "copy")).lm_head.weight.equal(tiny.oracle(out).lm_head.weight)


def test_a_bad_name_is_found_at_once_and_an_adapter_alone_is_the_repository(hub, push, tmp_path, monkeypatch):
    flags = ["--lora_rank", 2, "--merge", "false"]
    assert "--hub_model_id" in push(tmp_path / "my model", *flags, status=2)
    assert not hub.requests and not os.path.exists(tmp_path / "my model")

    monkeypatch.delenv("HF_TOKEN")
    assert "needs a login" in push(tmp_path / "mine", *flags)
    assert "adapter_config.json" in hub.models["me/mine"] and "config.json" not in hub.models["me/mine"]


def test_a_repository_is_private_unless_the_opposite_is_asked_for(hub, push, tmp_path):
    assert "private" in push(tmp_path / "closed").splitlines()[-1]
    assert "public" in push(tmp_path / "open", "--hub_private_repo", "false").splitlines()[-1]
    assert hub.private == {"me/closed"} and "config.json" in hub.models["me/open"]


@pytest.mark.parametrize("flags", [[], ["--hub_private_repo", "true", "--hub_model_id", "me/out"]])
def test_a_public_repository_is_refused_before_training(hub, push, tmp_path, flags):
    hub.models["me/out"] = {}
    assert "me/out is public" in push(tmp_path / "out", *flags, status=2)
    assert not hub.models["me/out"] and not (tmp_path / "out").exists()


def test_a_repository_that_could_not_be_checked_is_refused_after_training(hub, push, tmp_path, monkeypatch):
    hub.models["me/out"] = {}
    monkeypatch.delenv("HF_TOKEN")
    assert re.search("is safe in .* me/out is public", push(tmp_path / "out", status=2))
    assert not hub.models["me/out"] and tiny.weights_in(tmp_path / "out")


def test_a_repository_holds_one_run(hub, push, tmp_path):
    out = tmp_path / "a" / "out"
    hub.models["me/out"] = {"README.md": b"A card", ".gitattributes": b"", "eval_results.json": b"{}"}
    hub.private.add("me/out")
    push(out)
    first = dict(hub.models["me/out"])
    assert first["README.md"] == b"A card"

    assert "holds another run" in push(tmp_path / "b" / "out", "--lora_rank", 2, status=2)
    assert "holds another run" in push(out, "--overwrite_output_dir", "--learning_rate", 1, status=2)
    assert hub.models["me/out"] == first and (out / "model.safetensors").read_bytes() == first["model.safetensors"]

    del hub.models["me/out"]["model.safetensors"]
    push(out.rename(tmp_path / "out"))
    assert hub.models["me/out"] == first


def test_of_two_runs_that_upload_at_once_the_second_sends_nothing(hub, push, tmp_path):
    hub.before_commit = lambda: hub.models["me/out"].update({"config.json": b"theirs"})
    assert "The model is safe in" in push(tmp_path / "out", status=2)
    assert hub.models["me/out"] == {"config.json": b"theirs"}


def test_no_file_that_a_loader_reads_is_mixed_with_the_model(hub, push, tmp_path):
    stale = ["added_tokens.json", "additional_chat_templates/tools.jinja", "chat_template.json", "config.json"]
    stale += ["model-00001-of-00002.safetensors", "pytorch_model.bin.index.json", "special_tokens_map.json"]
    hub.models["me/out"] = dict.fromkeys(stale, b"{}")
    hub.private.add("me/out")
    assert ", ".join(stale) in push(tmp_path / "out", status=2)
    assert list(hub.models["me/out"]) == stale and not (tmp_path / "out").exists()


def test_a_second_upload_removes_only_what_the_first_one_sent(hub, push, tmp_path):
    push(tmp_path / "out", "--lora_rank", 2, "--merge", "false")
    files = hub.models["me/out"]
    files["special_tokens_map.json"] = b"{}"
    assert "special_tokens_map.json" in push(tmp_path / "out", "--lora_rank", 2, "--merge", "false", status=2)
    del files["special_tokens_map.json"]

    # A merged model beside the adapter would load with the adapter on top of it.
    push(tmp_path / "out", "--lora_rank", 2)
    assert {"config.json", "adapter/adapter_config.json"} <= files.keys() and "adapter_config.json" not in files


@pytest.mark.parametrize(
    ("place", "base", "revision"),
    [("private/base", "", None), (f"private/models--team--base/snapshots/{'c' * 40}", "team/base", "c" * 40)],
)
def test_no_local_path_is_sent(hub, push, tmp_path, llama, place, base, revision):
    from peft import PeftModel

    model = shutil.copytree(llama, tmp_path / place)
    for name, key in [("tokenizer_config.json", "spm_model_file"), ("config.json", "cache_dir")]:
        settings = json.loads((model / name).read_text()) | {key: str(model), "pad_token_note": "/think"}
        (model / name).write_text(json.dumps(settings))
    push(tmp_path / "out", "--lora_rank", 2, model=model)

    sent = hub.models["me/out"]
    assert not [name for name, body in sent.items() if str(tmp_path.parent).encode() in body]
    assert json.loads(sent["config.json"])["pad_token_note"] == "/think"
    config = json.loads(sent["adapter/adapter_config.json"])
    assert (config["base_model_name_or_path"], config["revision"]) == (base, revision)
    assert str(model) in (tmp_path / "out" / "adapter" / "adapter_config.json").read_text()
    PeftModel.from_pretrained(tiny.oracle(llama), downloaded(sent, tmp_path / "copy") / "adapter")
