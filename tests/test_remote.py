"""Remote sources, against servers on loopback: plain HTTP, moto's S3, and a stand-in for the hub."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

import tiny
from extras.sources import remote
from support import UserError
from support.rows import sources

BODY = b'{"text": "one"}\n{"text": "two"}\n'
ROOT = Path(__file__).resolve().parent.parent


class Handler(BaseHTTPRequestHandler):
    """Serves `server.files`, after playing the faults in `server.faults`, one a request."""

    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        server.requests.append(path)
        fault = server.faults.pop(0) if server.faults else None
        if isinstance(fault, int) or path not in server.files:
            return self.send_error(fault or 404)
        body = server.files[path]
        self.send_response(200)
        self.send_header(*(("Transfer-Encoding", "chunked") if fault == "cut chunk" else ("Content-Length", len(body))))
        if server.stamps:
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.end_headers()
        self.wfile.write({"cut": body[:16], "cut chunk": b"10\r\n" + body[:16] + b"\r\n"}.get(fault, body))

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setattr(remote, "WAITS", (0, 0, 0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.faults, server.requests, server.stamps = {"/a.jsonl": BODY}, [], [], True
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def contents(url, cache):
    return [file.path.read_bytes() for file in sources.locate(url, cache)]


@pytest.mark.parametrize("faults", [[], [503], [429, 500], ["cut"], ["cut chunk"]], ids=str)
def test_transient_faults_are_retried(server, tmp_path, faults):
    server.faults = list(faults)
    assert contents(server.url + "/a.jsonl", tmp_path) == [BODY]
    assert len(server.requests) == len(faults) + 1


@pytest.mark.parametrize("status", [403, 404])
def test_a_refusal_is_not_retried_nor_hidden_by_an_old_copy(server, tmp_path, status):
    contents(server.url + "/a.jsonl", tmp_path)
    server.faults = [status]
    with pytest.raises(UserError, match=str(status)):
        contents(server.url + "/a.jsonl", tmp_path)
    assert len(server.requests) == 2


def test_a_cut_off_body_is_never_kept(server, tmp_path):
    server.faults = ["cut"] * 4
    with pytest.raises(UserError, match="cut off"):
        contents(server.url + "/a.jsonl", tmp_path)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"text" in path.read_bytes()]


def test_an_unchanged_file_is_not_downloaded_again(server, tmp_path):
    before = sources.locate(server.url + "/a.jsonl", tmp_path)[0].path.stat()
    after = sources.locate(server.url + "/a.jsonl", tmp_path)[0].path.stat()
    assert (before.st_ino, before.st_mtime_ns) == (after.st_ino, after.st_mtime_ns)


@pytest.mark.parametrize("stamps", [True, False])
def test_a_changed_file_is_downloaded_and_serves_when_the_server_is_down(server, tmp_path, stamps):
    server.stamps = stamps
    contents(server.url + "/a.jsonl", tmp_path)
    server.files["/a.jsonl"] = changed = BODY.replace(b"one", b"One")
    assert contents(server.url + "/a.jsonl", tmp_path) == [changed]
    server.faults = [503] * 4
    [file] = sources.locate(server.url + "/a.jsonl", tmp_path)
    assert file.path.read_bytes() == changed and "last downloaded copy" in file.notes[0]


def test_with_no_version_stamp_a_copy_that_is_being_read_is_left_alone(server, tmp_path, llama, rows):
    server.stamps = False
    server.files["/a.jsonl"] = rows.read_bytes()
    before = sources.locate(server.url + "/a.jsonl", tmp_path)[0].path.stat()
    after = sources.locate(server.url + "/a.jsonl", tmp_path)[0].path.stat()
    assert (before.st_ino, before.st_mtime_ns) == (after.st_ino, after.st_mtime_ns)
    output = tiny.run("data", model=llama, data=server.url + "/a.jsonl", cache_dir=tmp_path, ranks=3).output
    assert "14 kept" in output


def test_a_name_keeps_its_type_and_loses_its_signature(server, tmp_path):
    server.files["/my dätä.csv"] = b"text\na\n"
    [file] = sources.locate(server.url + "/my dätä.csv?signature=secret", tmp_path)
    assert file.kind == "csv" and "secret" not in file.name


def test_a_web_page_is_not_taken_for_the_file(server, tmp_path):
    server.files["/a.txt"] = b"\n<!DOCTYPE html><title>Sign in</title>"
    with pytest.raises(UserError, match="raw file"):
        contents(server.url + "/a.txt", tmp_path)


def test_a_cache_that_cannot_be_written_is_an_error(server, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="Not a directory"):
        contents(server.url + "/a.jsonl", tmp_path / "file")


def locate_elsewhere(urls, cache, blocked=(), **environment):
    """What `locate` gives in a new process, since libraries read their settings on import."""
    script = f"""
import json, pathlib, sys
sys.modules.update(dict.fromkeys({blocked!r}))
from extras.sources import remote
from support import UserError
from support.rows import sources
remote.WAITS = (0,)
for url in {urls!r}:
    try:
        print(json.dumps([file.path.read_text() for file in sources.locate(url, pathlib.Path({str(cache)!r}))]))
    except UserError as error:
        print(json.dumps(str(error)))
"""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "AWS_", "FSSPEC_"))}
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=inherited | environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_the_base_install_reads_http_and_names_what_s3_needs(server, tmp_path):
    urls = [server.url + "/a.jsonl", "s3://bucket/a.jsonl"]
    http, s3 = locate_elsewhere(urls, tmp_path, blocked=("aiohttp", "requests", "s3fs"))
    assert http == [BODY.decode()] and "pip install s3fs" in s3


def test_s3(tmp_path, monkeypatch):
    s3fs, moto = pytest.importorskip("s3fs"), pytest.importorskip("moto.server")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        dummies = {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "DEFAULT_REGION": "us-east-1"}
        sealed = {"EC2_METADATA_DISABLED": "true", "CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}
        for name, value in (dummies | sealed | {"ENDPOINT_URL": endpoint}).items():
            monkeypatch.setenv(f"AWS_{name}", value)
        monkeypatch.setitem(pytest.importorskip("fsspec.config").conf, "s3", {"endpoint_url": endpoint})
        s3 = s3fs.S3FileSystem(endpoint_url=endpoint, skip_instance_cache=True)
        s3.call_s3("create_bucket", Bucket="bucket")
        s3.pipe({"bucket/train/a.jsonl": b"a", "bucket/train/b.jsonl": b"b", "bucket/test/c.jsonl": b"c"})
        assert contents("s3://bucket/train", tmp_path) == contents("s3://bucket/train/", tmp_path) == [b"a", b"b"]
        assert contents("s3://bucket/*/[bc].jsonl", tmp_path) == [b"c", b"b"]
        assert contents("s3://bucket/train/a.jsonl", tmp_path) == [b"a"]
        s3.pipe("bucket/train/a.jsonl", b"A")
        assert contents("s3://bucket/train/a.jsonl", tmp_path) == [b"A"]
        with pytest.raises(UserError, match="several splits"):
            contents("s3://bucket", tmp_path)
        with pytest.raises(UserError, match="FileNotFoundError"):
            contents("s3://bucket/absent.jsonl", tmp_path)
    finally:
        server.stop()


def test_hub_data_sets_against_a_stand_in(server, tmp_path):
    """The routes are those of HfApi.repo_info, HfApi.list_repo_tree and hf_hub_url."""

    def publish(files):
        listing = [
            {"type": "file", "path": name, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
            for name, body in files.items()
        ]
        server.files = {f"/datasets/me/set/resolve/main/{name}": body for name, body in files.items()}
        server.files["/api/datasets/me/set"] = b'{"id": "me/set"}'
        server.files["/api/datasets/me/set/tree/main"] = json.dumps(listing).encode()

    repo, hub = "hf://datasets/me/set", {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home")}
    hub |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
    publish({"README.md": b"card", "train.jsonl": b"old", "test.jsonl": b"test"})
    urls = [f"{repo}/train.jsonl", f"{repo}/train.jsonl", f"{repo}/test*", repo, f"{repo}/absent.jsonl"]
    first, again, globbed, whole, absent = locate_elsewhere(urls, tmp_path, **hub)
    assert first == again == ["old"] and globbed == ["test"] and "several splits" in whole and "NotFound" in absent
    assert server.requests.count("/datasets/me/set/resolve/main/train.jsonl") == 1

    publish({"README.md": b"card", "train.jsonl": b"new"})
    assert locate_elsewhere([urls[0], repo], tmp_path, **hub) == [["new"], ["new"]]
    server.requests.clear()
    seen, unseen = locate_elsewhere([repo, f"{repo}/other.jsonl"], tmp_path, HF_HUB_OFFLINE="1", **hub)
    assert seen == ["new"] and "HF_HUB_OFFLINE" in unseen and not server.requests


def test_offline_a_model_needs_only_the_files_that_transformers_has_cached(tmp_path, llama):
    """The hub's client keeps a listing of the repository, and refuses a snapshot that lacks a wanted file."""
    commit = "a" * 40
    cached = tmp_path / "models--me--model"
    snapshot = shutil.copytree(llama, cached / "snapshots" / commit)
    listing = {name: {"size": 1, "blob_id": commit} for name in [*os.listdir(llama), "tokenizer.model"]}
    stored = {"refs/main": commit, f"trees/{commit}.json": json.dumps({"format_version": 1, "files": listing})}
    for name, text in stored.items():
        (cached / name).parent.mkdir()
        (cached / name).write_text(text)

    script = """
import pytest
from huggingface_hub import errors, snapshot_download
from support import hub
with pytest.raises(errors.LocalEntryNotFoundError, match="tokenizer.model"):
    snapshot_download("me/model", allow_patterns="tokenizer*")
print(hub.fetch("me/model", "", weights=True))
"""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=environment, text=True)
    assert output.strip() == str(snapshot)
