"""What Weights & Biases is sent, as its offline files show it."""

import json

import pytest

import tiny


@pytest.fixture
def offline(tmp_path, monkeypatch):
    home = str(tmp_path / "home")
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "CONFIG_DIR": home, "DATA_DIR": home, "CACHE_DIR": home}
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)


def sent_from(folder):
    """The bytes that `wandb sync` would send. The debug logs stay on this machine."""
    [run] = folder.glob("wandb/offline-run-*")
    return run.name, b"".join(path.read_bytes() for path in [*run.glob("*.wandb"), *run.glob("files/*")])


def test_wandb_gets_neither_the_command_line_nor_the_screen_nor_a_local_path(tmp_path, llama, rows, offline):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("A confidential question\n")
    options = {"model": llama, "data": rows, "output_dir": tmp_path / "out", "prompt_file": prompts, "prompt_tokens": 2}
    assert "A confidential question" in tiny.train(**options, report_to="wandb").output

    name, sent = sent_from(tmp_path / "out")
    assert name.endswith(json.loads((tmp_path / "out" / "run.json").read_text())["id"])
    assert b"rows.jsonl" in sent and b"train_loss" in sent
    for private in ("--report_to", "confidential", str(tmp_path.parent)):
        assert private.encode() not in sent


def test_wandbs_own_variables_count(tmp_path, llama, rows, offline, monkeypatch):
    (tmp_path / "logs").mkdir()
    for name, value in {"NAME": "a-chosen-name", "RUN_ID": "chosen7", "DIR": str(tmp_path / "logs")}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    tiny.train(model=llama, data=rows, output_dir=tmp_path / "out", report_to="wandb")
    name, sent = sent_from(tmp_path / "logs")
    assert name.endswith("-chosen7") and b"a-chosen-name" in sent
