"""Kill training runs at random moments, changing the rank count each time, and compare them with unbroken runs.

python bench/kills.py [--kills 100] [--seed 0]

The SIGKILLs are aimed in equal parts at start-up and the first steps, at a save, and at the export. Some hit
every rank, as when a node is lost, and some hit one rank, after which the others must end by themselves.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

import tiny  # noqa: E402
from support import read_json  # noqa: E402

STEPS, KILLS_A_RUN, TOLERANCE = 9, 8, 1e-5
COMMON = {
    "device": "cpu", "precision": "fp32", "batch_size": 4, "max_steps": STEPS, "learning_rate": 3e-3,
    "adam_epsilon": 1e-4, "logging_steps": 1, "save_steps": 1,
}  # fmt: skip
RECIPES: dict[str, dict[str, Any]] = {"full": {}, "lora": {"lora_rank": 2}, "dpo": {"objective": "dpo"}}
Aim = tuple[str, int]  # the start of a phase, and which time of the launch that it comes
Journal = list[tuple[float, str]]  # when the first rank entered each phase


def trace(journal: Path) -> None:
    """In each rank: write several files for each checkpoint. The first rank also notes what it is doing."""
    import train
    from support import checkpoint, weights

    weights.FILE_BYTES = 40_000

    def note(phase: str) -> None:
        with journal.open("a") as file:
            file.write(f"{time.time()} {phase}\n")

    def noted(function: Callable[..., Any], during: str, after: str, *arguments: Any, **settings: Any) -> Any:
        note(during)
        result = function(*arguments, **settings)
        note(after)
        return result

    if os.environ.get("RANK", "0") == "0":
        note("start-up")
        train.accumulate = partial(noted, train.accumulate, "step", "step")
        checkpoint.save = partial(noted, checkpoint.save, "save", "step")
        checkpoint.finish = partial(noted, checkpoint.finish, "export", "exit")


def read(journal: Path) -> Journal:
    return [(float(when), phase) for when, phase in map(str.split, journal.read_text().split("\n")[:-1])]


def launch(
    options: dict[str, Any], ranks: int, aim: Aim = ("", 0), delay: float = 0, victims: Sequence[int] = ()
) -> tuple[Journal, bool]:
    """Kill the `victims` some seconds after the `aim`. Return the journal, and whether any was hit."""
    with tempfile.NamedTemporaryFile("r") as output, tempfile.NamedTemporaryFile() as notes:
        journal = Path(notes.name)
        processes = tiny.start("train", options, output.name, ranks * (ranks > 1), partial(trace, journal))
        try:
            while victims and processes[0].is_alive() and [phase for _, phase in read(journal)].count(aim[0]) < aim[1]:
                time.sleep(0.002)
            processes[0].join(delay)
            for victim in victims:
                processes[victim].kill()
            seen = read(journal)
            for process in processes:
                process.join(120)
            statuses = [process.exitcode for process in processes]
            assert None not in statuses, f"a rank hangs: {statuses}\n{output.read()}"
        finally:
            for process in processes:
                process.kill()
                process.join()
        hit, text = -signal.SIGKILL in statuses, output.read()
        assert hit or set(statuses) == {0}, f"{statuses}\n{text}"
        assert "is damaged" not in text, text
        return seen if hit else read(journal), hit


def durations(journal: Journal) -> dict[str, float]:
    """Of the last save, of the export, and of all that comes before the third step."""
    found = {phase: end - start for (start, phase), (end, _) in zip(journal, journal[1:])}
    return found | {"start-up": [when for when, phase in journal if phase == "save"][1] - journal[0][0]}


def distance(folder: Path, unbroken: Path) -> float:
    """The largest difference in a weight, once the files and the logs are seen to agree."""
    names = [{path.name for path in where.iterdir() if "checkpoint" not in path.name} for where in (folder, unbroken)]
    plain = [{name for name in group if not name.startswith("reference")} for group in names]
    assert plain[0] == plain[1], names
    assert tiny.logged(folder, "step") == tiny.logged(unbroken, "step")
    assert all(abs(a - b) < TOLERANCE for a, b in zip(tiny.logged(folder), tiny.logged(unbroken), strict=True))
    ours, theirs = tiny.weights_in(folder), tiny.weights_in(unbroken)
    assert ours.keys() == theirs.keys()
    return max((ours[name] - theirs[name]).abs().max().item() for name in theirs)


def torment(root: Path, model: Path, kills: int, seed: int) -> tuple[Counter[str], list[float]]:
    """Where the kills landed, and each run's distance from the unbroken one."""
    rng, landed, distances = random.Random(seed), Counter[str](), list[float]()
    seconds: dict[str, dict[str, float]] = {}
    while landed.total() < kills:
        kind = list(RECIPES)[len(distances) % len(RECIPES)]
        data = tiny.write_rows(root / f"{kind}.jsonl", tiny.make_rows(10, pairs=kind == "dpo"))
        options = COMMON | RECIPES[kind] | {"model": model, "data": data, "cache_dir": root / "cache"}
        if kind not in seconds:
            seconds[kind] = durations(launch(options | {"output_dir": root / kind}, 1)[0])
        options["output_dir"] = folder = root / f"run-{len(distances)}"
        count, ranks = min(KILLS_A_RUN, kills - landed.total()), 1
        # Aiming at the export lets the steps finish, so those kills come last.
        for aim in sorted((rng.choice(["start-up", "save", "export"]) for _ in range(count)), key="export".__eq__):
            ranks = rng.choice([other for other in (1, 2, 3) if other != ranks])
            # Ranks that have yet to meet cannot miss each other; ending those is torchrun's work.
            victims = list(range(ranks)) if aim == "start-up" or rng.random() < 0.5 else [rng.randrange(ranks)]
            nth, delay = rng.randint(1, 3) if aim == "save" else 1, rng.uniform(0, seconds[kind][aim] * ranks)
            journal, hit = launch(options, ranks, (aim, nth), delay, victims)
            landed.update([journal[-1][1]] if hit else [])
            if read_json(folder / "run.json").get("finished"):
                break
        launch(options, rng.choice([1, 2, 3]))
        distances.append(distance(folder, root / kind))
        print(f"{kind}: weights within {distances[-1]:.1e}; {landed.total()} kills so far", flush=True)
        assert distances[-1] < TOLERANCE
    return landed, distances


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        model = tiny.make_model(Path(root, "model"), tie_word_embeddings=True)
        landed, distances = torment(Path(root), model, arguments.kills, arguments.seed)
    print(f"{landed.total()} kills:", ", ".join(f"{count} in {phase}" for phase, count in landed.most_common()))
    print(f"All {len(distances)} runs ended with the unbroken run's weights, within {max(distances):.1e}.")


if __name__ == "__main__":
    main()
