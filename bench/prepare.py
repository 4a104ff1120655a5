"""How fast data is prepared, and in how much memory. Every measurement runs in a process of its own.

python bench/prepare.py chats --data gsm8k_train.jsonl   # beside TRL's SFTTrainer and bare encode_batch_fast
python bench/prepare.py text --data wikitext2_valid.txt  # 100 MB to 1 GB, as one document and as many rows
python bench/prepare.py growth                           # one row of 1.4 MB and of 14; a chat of 100 turns and of 1,000
python bench/prepare.py warm --rows 10000000             # a second start, the step plan included
"""

import argparse
import json
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from hashlib import sha256
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from support import hub, read_json
from support.command_line import parse
from support.options import Options
from support.rows import cache, corpus, sources, tokenizer

MAX_LENGTH = 2048


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def plaintune(model: Path, path: Path, processes: int, more: dict[str, Any]) -> tuple[float, int, float, str]:
    """Seconds from a path to the arrays; their tokens and their hash; and all the processes' peaks, in MiB."""
    settings = {"cache_dir": str(path.parent / f"cache-{processes}"), "max_seq_length": MAX_LENGTH} | more
    options = Options(dataset_num_proc=processes, **settings)
    tok = tokenizer.load(model, read_json(model / "config.json"), options)
    peaks: dict[str, int] = {}
    threading.Thread(target=watch_memory, args=[peaks], daemon=True).start()
    start = time.perf_counter()
    files = sources.locate(str(path), path.parent)
    prepared = cache.prepare(files, corpus.source_shape(files, options, tok.eos_token), tok, options).arrays
    seconds = time.perf_counter() - start
    note_peaks(peaks)
    peak = sum(peaks.values()) / 1024
    return seconds, len(prepared.tokens), peak, sha256(prepared.examples.tobytes()).hexdigest()[:8]


def note_peaks(peaks: dict[str, int]) -> None:
    """Of this process and of its children, in KiB. It needs Linux."""
    with suppress(OSError, IndexError):  # a process may have just ended
        children = [path.read_text() for path in Path("/proc/self/task").glob("*/children")]
        for process in ["self", *" ".join(children).split()]:
            peaks[process] = int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc", process, "status").read_text())[0])


def watch_memory(peaks: dict[str, int]) -> None:
    while True:
        note_peaks(peaks)
        time.sleep(0.2)


def elsewhere(python: str, model: Path, path: Path, processes: int, **more: Any) -> Any:
    """`plaintune`, in a process of that Python. `transformers` needs tokenizers 0.2x, so 1.x is in another one."""
    job = json.dumps([str(model), str(path), processes, more])
    return json.loads(subprocess.check_output([python, __file__, "--one", job]))


def bare(model: Path, path: Path) -> tuple[float, int]:
    """The tokenizer alone, on chats that are rendered already."""
    from transformers import AutoTokenizer

    tok = AutoTokenizer.from_pretrained(model)
    chats = [json.loads(line)["messages"] for line in path.read_text().splitlines()]
    texts: Any = tok.apply_chat_template(chats, tokenize=False)
    start = time.perf_counter()
    encodings = tok.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    return time.perf_counter() - start, sum(map(len, encodings))


def trl(model: Path, path: Path, processes: int) -> tuple[float, int]:
    """Loading the file, plus the time in SFTTrainer's own preparation. Building the trainer is not counted."""
    import datasets
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    class Timed(SFTTrainer):
        def _prepare_dataset(self, *arguments: Any, **keywords: Any) -> Any:
            start = time.perf_counter()
            prepared = super()._prepare_dataset(*arguments, **keywords)
            self.seconds = time.perf_counter() - start
            return prepared

    multiprocessing.set_start_method("fork", force=True)  # as in a user's script: its workers import nothing anew
    datasets.disable_progress_bars()
    scratch, start = str(path.parent / f"trl-{processes}"), time.perf_counter()
    rows = datasets.Dataset.from_json(str(path), cache_dir=scratch)
    loading = time.perf_counter() - start
    network = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model, num_hidden_layers=1))
    workers = processes if processes > 1 else None
    settings = SFTConfig(scratch, max_length=MAX_LENGTH, dataset_num_proc=workers, use_cpu=True, report_to="none")
    tok = AutoTokenizer.from_pretrained(model)
    trainer: Any = Timed(network, settings, train_dataset=rows, processing_class=tok)
    return loading + trainer.seconds, sum(map(len, trainer.train_dataset["input_ids"]))


def chats(model: Path, arguments: argparse.Namespace) -> None:
    pairs = [json.loads(line) for line in arguments.data.read_text("utf-8").splitlines()]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "chats.jsonl")
        with path.open("w") as out:
            for number, pair in enumerate(islice(cycle(pairs), arguments.rows)):  # numbered, so that no text repeats
                turns = {"user": pair["prompt"], "assistant": pair["completion"]}
                messages = [{"role": role, "content": f"{number}. {text.strip()}"} for role, text in turns.items()]
                print(json.dumps({"messages": messages}), file=out)

        def line(name: str, seconds: float, tokens: int, peak: float = 0, digest: str = "") -> None:
            print(f"| {name} | {seconds:.2f} | {arguments.rows / seconds:,.0f} | {tokens:,} | {digest} |", flush=True)

        print("| preparation | seconds | rows/s | tokens | hash of the examples |\n|---|---|---|---|---|")
        for count in arguments.processes:
            for python in arguments.python:
                name = f"plaintune, tokenizers {version_in(python)}, dataset_num_proc {count}"
                line(name, *elsewhere(python, model, path, count))
                shutil.rmtree(path.parent / f"cache-{count}")
            line(f"TRL, dataset_num_proc {count}", *alone(trl, model, path, count))
        line("encode_batch_fast", *alone(bare, model, path))


def version_in(python: str) -> str:
    return subprocess.check_output(
        [python, "-c", "import tokenizers; print(tokenizers.__version__)"], text=True
    ).strip()


def growth(model: Path, arguments: argparse.Namespace) -> None:
    """One large row of each kind, and then one ten times as large. Each is kept whole."""
    words = "The quick brown fox jumps over the lazy dog. "
    question = {"role": "user", "content": "Say it."}
    markers = {"response_template": "A:", "instruction_template": "Q:"}
    kinds: dict[str, tuple[Callable[[int], Any], dict[str, str]]] = {
        "a reply": (lambda n: {"prompt": "Say it.", "completion": words * n}, {}),
        "a chat's reply": (lambda n: {"messages": [question, {"role": "assistant", "content": words * n}]}, {}),
        "many marked replies": (lambda n: {"text": "".join(f"Q: {i}? A: {words[:28]}" for i in range(n))}, markers),
        "a long last question": (lambda n: {"text": "Q: So? A: Yes. Q: " + words * n}, markers),
    }
    print("| one row of | MB | seconds | peak MiB |\n|---|---|---|---|")
    for name, (row, options) in kinds.items():
        for count in (31_000, 310_000):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "row.jsonl")
                size = path.write_text(json.dumps(row(count)))
                seconds, _, peak, _ = elsewhere(arguments.python[0], model, path, 1, max_seq_length=10**8, **options)
            print(f"| {name} | {size / 1e6:.1f} | {seconds:.1f} | {peak:.0f} |", flush=True)

    # A turn is one message here, and a chat may have no more than 1,000.
    print("\n| ten chats of | tokens | seconds | peak MiB |\n|---|---|---|---|")
    for count in (100, 1000):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "chats.jsonl")
            with path.open("w") as out:
                for number in range(10):
                    roles = islice(cycle(["user", "assistant"]), count)
                    messages = [{"role": role, "content": f"{number}.{i}. {words}"} for i, role in enumerate(roles)]
                    print(json.dumps({"messages": messages}), file=out)
            seconds, tokens, peak, _ = elsewhere(arguments.python[0], model, path, 1, max_seq_length=10**8)
        print(f"| {count:,} turns | {tokens:,} | {seconds:.2f} | {peak:.0f} |", flush=True)


def text(model: Path, arguments: argparse.Namespace) -> None:
    lines = [line for line in arguments.data.read_text("utf-8").splitlines(keepends=True) if line.strip()]
    forms = {"text.txt": lines, "rows.jsonl": [json.dumps({"text": line}) + "\n" for line in lines]}
    print("| file | MB | seconds | MB/s | tokens | peak MiB | warm seconds |\n|---|---|---|---|---|---|---|")
    for name, parts in forms.items():
        for megabytes in arguments.megabytes:
            with tempfile.TemporaryDirectory() as folder:
                path, endless = Path(folder, name), cycle(parts)
                with path.open("wb") as out:
                    while out.tell() < megabytes * 1e6:
                        out.write(next(endless).encode())
                job = arguments.python[0], model, path, arguments.processes[-1]
                seconds, tokens, peak, _ = elsewhere(*job)
                warm, *_ = elsewhere(*job)
            figures = f"{seconds:.1f} | {megabytes / seconds:.2f} | {tokens:,} | {peak:.0f} | {warm:.2f}"
            print(f"| {name} | {megabytes:g} | {figures} |", flush=True)


def data_work(model: Path, path: Path) -> float:
    """Seconds for all that a run does with its data before the first step: the report and the plan too."""
    import data

    options = parse(["--model", str(model), "--data", str(path), "--cache_dir", str(path.parent), "--val_size", "1000"])
    origin = hub.locate(options, weights=False)
    start = time.perf_counter()
    options, _, dataset, _, _ = data.prepare(hub.options_for(options, origin), origin)
    dataset.longest(options)
    return time.perf_counter() - start


def warm(model: Path, arguments: argparse.Namespace) -> None:
    """Encoding millions of rows takes long, so the cache of the first thousand is repeated, with new hashes."""
    with tempfile.TemporaryDirectory() as folder:
        path, copies = Path(folder, "rows.jsonl"), arguments.rows // 1000
        options = Options(cache_dir=folder, max_seq_length=4096)
        tok = tokenizer.load(model, read_json(model / "config.json"), options)
        path.write_text(text := "".join(f'{{"prompt": "row", "completion": " {n}"}}\n' for n in range(1000)))
        files = sources.locate(str(path), path.parent)
        shape = corpus.source_shape(files, options, tok.eos_token)
        small = cache.prepare(files, shape, tok, options)
        examples = np.tile(small.arrays.examples, copies)
        examples["hash"] = np.random.default_rng(0).integers(0, 2**63, len(examples))
        path.write_text(text * copies)

        def write(large: Path) -> dict[str, Any]:
            shutil.copytree(small.folder, large, dirs_exist_ok=True)
            examples.tofile(large / "examples")
            return read_json(large / "about.json") | {"read": len(examples)}

        key = cache.key(small.recipe._replace(contents=cache.identify([path])))
        cache.build_once(Path(folder, "prepared", key, small.folder.name), "repeating the cache", write)
        seconds = ", ".join(f"{alone(data_work, model, path):.2f}" for _ in range(3))
    print(f"{len(examples):,} examples, three warm starts: {seconds} s")


def main() -> None:
    if sys.argv[1:2] == ["--one"]:
        model_name, path, processes, more = json.loads(sys.argv[2])
        print(json.dumps(plaintune(Path(model_name), Path(path), processes, more)))
        return

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["chats", "text", "growth", "warm"])
    parser.add_argument("--data", type=Path, help="prompt/completion JSON Lines, or text; repeated")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or hub id")
    parser.add_argument("--rows", type=int, default=30_000)
    parser.add_argument("--processes", type=int, nargs="+", default=sorted({1, cores}), help="dataset_num_proc")
    parser.add_argument("--python", nargs="+", default=[sys.executable], help="for plaintune, such as one with 1.x")
    parser.add_argument("--megabytes", type=float, nargs="+", default=[100, 300, 1000])
    arguments = parser.parse_args()
    if arguments.what in ("chats", "text") and not arguments.data:
        parser.error(f"{arguments.what} needs --data")
    model = Path(arguments.model)
    if not model.is_dir():
        model = Path(snapshot_download(arguments.model, allow_patterns=hub.SMALL_FILES))
    print(f"{cores} cores, {arguments.model}\n")
    {"chats": chats, "text": text, "growth": growth, "warm": warm}[arguments.what](model, arguments)


if __name__ == "__main__":
    main()
