"""A hub on loopback, with the routes that huggingface_hub calls to list and fetch a data set and to upload a model."""

import base64
import hashlib
import json
import os
import re
import sys
import threading
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import tiny


def commit_of(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if path == "/api/whoami-v2":
            return self.reply({"name": "me"})
        if path.startswith("/api/models/"):
            return self.describe_model(path.removeprefix("/api/models/"))
        if (fetched := re.fullmatch(r"/(.+)/resolve/\w+/(.+)", path)) and fetched[1] in hub.models:
            return self.send_file(hub.models[fetched[1]], fetched[2])
        if tree := re.fullmatch(r"/api/datasets/(.+)/tree/\w{40}", path):
            entry = {"type": "file", "size": 1, "oid": "a" * 40}
            return self.reply([entry | {"path": file} for file in hub.data_sets[tree[1]]])
        listed = re.fullmatch(r"/api/datasets/(.+?)(?:/revision/(.+))?", path)
        fetched = re.fullmatch(r"/datasets/(.+)/resolve/\w{40}/(.+)", path)
        name = (listed or fetched or [0, ""])[1]
        name = hub.renamed.get(name, name) if listed else name
        if name not in hub.data_sets:
            return self.reply({}, 404, X_Error_Code="RepoNotFound")

        files = hub.data_sets[name]
        if fetched:
            return self.send_file(files, fetched[2])
        if listed[2] not in (None, "main", commit_of(files)):
            return self.reply({}, 404, X_Error_Code="RevisionNotFound")
        self.reply({"id": name, "sha": commit_of(files), "siblings": [{"rfilename": file} for file in files]})

    do_HEAD = do_GET

    def send_file(self, files, name):
        body = files[name]
        self.reply(body, ETag=f'"{hashlib.sha1(body).hexdigest()}"', X_Repo_Commit=commit_of(files))

    def describe_model(self, name):
        hub = self.server
        if name not in hub.models:
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        files = hub.models[name]
        siblings = [{"rfilename": file} for file in files]
        self.reply({"id": name, "private": name in hub.private, "sha": commit_of(files), "siblings": siblings})

    def do_POST(self):
        hub = self.server
        hub.requests.append(self.path)
        lines = [json.loads(line) for line in self.rfile.read(int(self.headers["Content-Length"])).splitlines()]
        if hub.is_read_only:
            return self.reply({"error": "You cannot write here"}, 403)
        if self.path == "/api/repos/create":
            name = f"{lines[0].get('organization') or 'me'}/{lines[0]['name']}"
            if name in hub.models:
                return self.reply({"url": f"{hub.url}/{name}"}, 409)
            hub.models[name] = {}
            if lines[0].get("private") or lines[0].get("visibility") == "private":
                hub.private.add(name)
            return self.reply({"url": f"{hub.url}/{name}"})

        name, action = re.match(r"/api/models/(.+)/(preupload|commit)/main", self.path).groups()
        if action == "preupload":
            modes = [file | {"uploadMode": "regular", "shouldIgnore": False} for file in lines[0]["files"]]
            hub.before_commit()
            return self.reply({"files": modes})
        if lines[0]["value"].get("parentCommit") not in (None, commit_of(hub.models[name])):
            return self.reply({"error": "A commit has happened since"}, 412)
        for line in lines:
            if line["key"] == "file":
                hub.models[name][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del hub.models[name][line["value"]["path"]]
        self.reply({"commitUrl": f"{hub.url}/{name}/commit/{'a' * 40}", "commitOid": "a" * 40})

    def log_message(self, *_):
        pass


@contextmanager
def serving(monkeypatch, home):
    """Processes that start inside the block know no other hub, and none of the user's logins."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.data_sets, hub.renamed, hub.models, hub.private, hub.requests = {}, {}, {}, set(), []
        hub.is_read_only = False
        hub.before_commit = lambda: None
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
            monkeypatch.delenv(name)
        settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(home), "HF_TOKEN": "hf_test", "WANDB_MODE": "disabled"}
        settings |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        for name, value in (settings | {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}).items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()


def with_arguments(arguments):
    from huggingface_hub import constants

    assert constants.ENDPOINT.startswith("http://127.0.0.1:"), "the hub's client was imported too soon"
    sys.argv[1:] = [*arguments, "--device", "cpu"]


def run(script, arguments, **how):
    """The output of a script that is given just these arguments."""
    return tiny.run(script, before=partial(with_arguments, list(map(str, arguments))), **how).output


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()
