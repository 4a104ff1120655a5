"""A model on the hub: which of its files are fetched, a refusal, and a cache that lacks some of them."""

import hashlib
import json
import re
import shutil
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit

import pytest

import stand_in_hub
import tiny

COMMIT = "a" * 40


class OneModel(BaseHTTPRequestHandler):
    """It serves the server's `folder` as me/model."""

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        files = {file.name: file.read_bytes() for file in hub.folder.iterdir()}
        hashes = {name: hashlib.sha1(body).hexdigest() for name, body in files.items()}
        status, headers, body = hub.status, {"X-Repo-Commit": COMMIT}, b"{}"
        if fetched := re.fullmatch(r"/me/model/resolve/\w+/(.+)", path):
            if fetched[1] in files:
                body, headers["ETag"] = files[fetched[1]], hashes[fetched[1]]
            else:
                status, headers["X-Error-Code"] = 404, "EntryNotFound"
        elif "/tree/" in path:
            listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": hashes[name]} for name in files]
            body = json.dumps(listing).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "me/model", "sha": COMMIT, "siblings": siblings}).encode()

        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch, llama):
    with stand_in_hub.serving(monkeypatch, tmp_path / "home") as hub:
        hub.RequestHandlerClass = OneModel
        hub.folder = shutil.copytree(llama, tmp_path / "served")
        hub.status = 200
        hub.cache = tmp_path / "home" / "hub" / "models--me--model"
        yield hub


def generate(**how):
    return stand_in_hub.run("generate", ["--model", "me/model", "--prompt", "a", "--max_new_tokens", 1], **how)


def test_the_shards_are_those_that_the_index_names(hub):
    weight_map = dict.fromkeys(tiny.weights_in(hub.folder), "part[1].safetensors")
    (hub.folder / "model.safetensors").rename(hub.folder / "part[1].safetensors")
    (hub.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    for stale in ("model-00001-of-00002.safetensors", "pytorch_model.bin"):
        (hub.folder / stale).write_text("stale")
    generate()
    assert not [path for path in hub.requests if "model-0" in path or path.endswith(".bin")]


def test_a_403_is_no_network_fault(hub):
    hub.status = 403
    output = generate(status=2)
    assert "refuses access to it (403)" in output and "network" not in output


@pytest.mark.parametrize(("file", "is_listed"), [("special_tokens_map.json", True), ("chat_template.jinja", False)])
def test_offline_a_file_that_the_cache_lacks_stops_the_run(hub, monkeypatch, file, is_listed):
    (hub.folder / file).write_text("{}" if file.endswith("json") else "{{ messages }}")
    (hub.folder / "merges.txt").write_text("")
    generate()
    (hub.cache / "snapshots" / COMMIT / "merges.txt").unlink()  # beside a tokenizer.json, nothing reads it
    if not is_listed:  # as other versions of the hub's client leave a cache
        shutil.rmtree(hub.cache / "trees")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    generate()
    (hub.cache / "snapshots" / COMMIT / file).unlink()
    assert file in generate(status=2)
