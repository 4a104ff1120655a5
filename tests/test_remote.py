"""Remote sources, against servers on loopback: plain HTTP, moto's S3, and a stand-in for the hub."""

import base64
import hashlib
import json
import os
import pickle
import subprocess
import sys
import threading
import traceback
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

import stand_in_hub
import tiny
from extras.sources import remote
from resuming import signal_in_step
from support import UserError
from support.command_line import hide_urls, options_from, parse
from support.rows import sources

BODY = b'{"text": "one"}\n{"text": "two"}\n'
OFFLINE = ["HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "TRANSFORMERS_OFFLINE"]
ROOT = Path(__file__).resolve().parent.parent


class Handler(BaseHTTPRequestHandler):
    """Serves `server.files`, after playing the faults in `server.faults`, one a request."""

    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        server.requests.append(path)
        server.logins.append(self.headers["Authorization"])
        if self.path in server.files:  # its query chooses the file
            path = self.path
        if path in server.moved:
            self.send_response(302)
            self.send_header("Location", server.moved[path])
            return self.end_headers()
        fault = server.faults.pop(0) if server.faults else None
        if isinstance(fault, int) or path not in server.files:
            return self.send_error(fault or 404, f"No {self.path}")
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
    for name in OFFLINE:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.faults, server.requests, server.stamps = {"/a.jsonl": BODY}, [], [], True
        server.logins, server.moved = [], {}
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def server():
    with serving() as server:
        yield server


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
@pytest.mark.parametrize("variable", OFFLINE)
def test_an_old_copy_serves_only_in_offline_mode(server, tmp_path, monkeypatch, stamps, variable):
    server.stamps = stamps
    contents(server.url + "/a.jsonl", tmp_path)
    server.files["/a.jsonl"] = changed = BODY.replace(b"one", b"One")
    assert contents(server.url + "/a.jsonl", tmp_path) == [changed]
    server.faults = [503] * 5
    monkeypatch.setenv(variable, "0")
    with pytest.raises(UserError, match="503.*HF_HUB_OFFLINE=1"):
        contents(server.url + "/a.jsonl", tmp_path)

    monkeypatch.setenv(variable, "True")
    [file] = sources.locate(server.url + "/a.jsonl", tmp_path)
    assert file.path.read_bytes() == changed and "last downloaded copy" in file.notes[0]
    assert file.path.stat().st_mode & 0o777 == 0o600
    server.files["/a.jsonl"] = BODY
    assert contents(server.url + "/a.jsonl", tmp_path) == [BODY]


def test_offline_a_copy_serves_from_a_cache_that_cannot_be_locked(server, tmp_path, monkeypatch):
    contents(server.url + "/a.jsonl", tmp_path)
    [lock] = tmp_path.rglob("lock")
    lock.unlink()
    lock.mkdir()  # permissions would not stop root
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert contents(server.url + "/a.jsonl", tmp_path) == [BODY]


def signed(server, name, query="sig=SECRET"):
    return f"{server.url.replace('://', '://me:SECRET@')}/{name}?{query}#SECRET"


def test_a_run_leaves_no_secret_and_resumes_with_a_new_signature(server, tmp_path, llama, rows):
    for part, count in (("a", 2), ("b", 3)):
        server.files[f"/held.jsonl?SECRET={part}"] = stand_in_hub.jsonl(tiny.make_rows(count, seed=count))
    server.files |= {"/a.jsonl": rows.read_bytes(), "/prompts.txt": b"red\n"}
    out = tmp_path / "out"
    recipe = {"model": llama, "output_dir": out, "cache_dir": tmp_path / "cache", "max_steps": 2, "save_steps": 1}
    recipe |= {"eval_data": [signed(server, "held.jsonl", f"SECRET={part}") for part in "ab"]}
    recipe |= {"prompt_file": signed(server, "prompts.txt"), "prompt_tokens": 1}

    stop = partial(signal_in_step, 1)
    output = tiny.train(**recipe, data=signed(server, "a.jsonl") + "::2", before=stop, status=143).output
    output += tiny.train(**recipe, data=signed(server, "a.jsonl", "sig=SECRET2") + "::2").output
    assert all(text in output for text in ("after step 1", "taken 2 times", "2 read", "3 read"))
    assert len({name for line in tiny.read_lines(out / "metrics.jsonl") for name in line if "held" in name}) == 2

    requests = len(server.requests)
    output += tiny.run("data", config=out / "run.json", status=2).output
    assert "Give the whole URL again" in output and len(server.requests) == requests
    assert "SECRET" not in output
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()]


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("https://SECRET@h:80/a.csv#SECRET::0.5", "https://***@h:80/a.csv?***::0.5"),
        ("https://me:SECRET@SECRET@h/a@1/b?to=SECRET@h", "https://***@h/a@1/b?***"),
        ("s3://SECRET:SECRET/SECRET@bucket/part-?.csv", "s3://***@bucket/part-?.csv"),
        ("az://box/folder?sv=1&sig=SECRET/SECRET", "az://box/folder?***"),
        ("zip://*.csv::simplecache::https://SECRET@h/a?SECRET", "zip://*.csv::simplecache::https://***@h/a?***"),
        ("https://h/a https://me:SECRET@h/b", "https://h/a https://***@h/b"),
        ("hf://datasets/me/set@v1/c#/part-?/day=1/*", None),
        ("file:///a/b.c?#d=1", None),
    ],
)
def test_options_hold_only_the_form_that_is_shown(tmp_path, given, shown):
    config = tmp_path / "run.json"
    config.write_text(json.dumps({"format_version": 1, "options": {"model": "m", "data": [given], "prompt": [given]}}))
    from_flags = parse(["--model", "m", f"--train_file={given}", "--prompt", given])
    from_python = options_from({"model": "m", "dataset": given, "prompt": given})
    for options in (from_flags, from_python, parse(["--config", str(config)])):
        assert options.data == (shown or given,) and options.prompt == (given,)
        assert b"SECRET" not in pickle.dumps(options.data)


@pytest.mark.parametrize("words", ["URL", "-data=URL", "--seed URL", "--config URL", "--precision URL", "--rl x URL"])
def test_a_mistake_echoes_no_secret(words):
    with pytest.raises(UserError) as raised:
        parse([*words.replace("URL", "https://me:SECRET@h/a.json?SECRET").split(), "--model", "m"])
    assert "SECRET" not in str(raised.value)


@pytest.mark.parametrize(("chain", "cause"), [("", "HTTPError 404"), ("simplecache::", "FileNotFoundError")])
def test_a_failure_quotes_no_secret_from_a_server_or_a_library(server, tmp_path, chain, cause):
    url = hide_urls({"data": chain + signed(server, "absent.jsonl")})["data"]
    with pytest.raises(UserError, match=cause) as raised:
        contents(url, tmp_path)
    assert "SECRET" not in "".join(traceback.format_exception(raised.value))


def test_a_password_is_sent_to_its_own_server_alone(server, tmp_path):
    with serving() as other:
        server.moved = {"/old.jsonl": "/new.jsonl", "/new.jsonl": other.url + "/a.jsonl"}
        assert contents(server.url.replace("://", "://me:a%2Fb@") + "/old.jsonl", tmp_path) == [BODY]
    assert server.logins == ["Basic " + base64.b64encode(b"me:a/b").decode()] * 2 and other.logins == [None]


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
        assert contents("s3://bucket/*/[ab].jsonl", tmp_path) == [b"a", b"b"]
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
