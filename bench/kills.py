"""Kill training runs at random moments, changing the rank count each time, and compare them with unbroken runs.

python bench/kills.py [--kills 100] [--seed 0]

The SIGKILLs are aimed in equal parts at start-up and the first steps, at a checkpoint's save, at the best
model's save, and at the export. Some hit every rank, as when a node is lost, and some hit one rank, after which the
others must end by themselves.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

import tiny  # noqa: E402
from support import read_json  # noqa: E402

STEPS = 9
KILLS_A_RUN = 8
RANK_COUNTS = (1, 2, 3)
TOLERANCE = 1e-5
COMMON = {
    "device": "cpu",
    "precision": "fp32",
    "batch_size": 4,
    "max_steps": STEPS,
    "learning_rate": 3e-3,
    "adam_epsilon": 1e-4,
    "logging_steps": 1,
    "save_steps": 1,
}
BEST = {"load_best_model_at_end": True, "val_size": 2, "eval_steps": 1, "save_steps": 2, "early_stopping_patience": 4}
RECIPES: dict[str, dict[str, Any]] = {
    "full": {},
    "best": BEST | {"learning_rate": 2e-2},  # so high that the last step is not the best
    "lora": {"lora_rank": 2},
    "dpo": {"objective": "dpo"},
    "best lora": BEST | {"lora_rank": 2},
}


class Entry(NamedTuple):
    """A line of the journal: the first rank has entered a phase."""

    when: float
    phase: str


class Kill(NamedTuple):
    phase: str
    nth: int  # which time of the launch that the phase comes
    delay: float  # seconds after its start
    victims: list[int]  # ranks


class Outcome(NamedTuple):
    journal: list[Entry]  # up to the kill, if that hit
    hit: bool


def trace(journal: Path) -> None:
    """In each rank: write several files for each checkpoint. The first rank also notes what it is doing."""
    from support.models import weights
    from support.runs import checkpoint, output_folder, saving

    weights.FILE_BYTES = 40_000

    def note(phase: str) -> None:
        with journal.open("a") as file:
            file.write(f"{time.time()} {phase}\n")

    def noted(function: Callable[..., Any], during: str, after: str, *arguments: Any, **settings: Any) -> Any:
        note(during)
        result = function(*arguments, **settings)
        note(after)
        return result

    def noted_if_best(function: Callable[..., None], folder: Path, write: Any, name: str = "") -> None:
        if name.startswith("best-"):
            noted(function, "best", "step", folder, write, name)
        else:
            function(folder, write, name)

    if os.environ.get("RANK", "0") == "0":
        note("start-up")
        tiny.WATCHERS.append(lambda run, step: note("step"))
        checkpoint.save = partial(noted, checkpoint.save, "save", "step")
        output_folder.write_together = partial(noted_if_best, output_folder.write_together)
        saving.export = partial(noted, saving.export, "export", "exit")


def read(journal: Path) -> list[Entry]:
    *whole_lines, _ = journal.read_text().split("\n")  # the last may be half written
    return [Entry(float(when), phase) for when, phase in map(str.split, whole_lines)]


def is_reached(kill: Kill, journal: Path) -> bool:
    phases = [entry.phase for entry in read(journal)]
    return phases.count(kill.phase) >= kill.nth


def launch(options: dict[str, Any], ranks: int, kill: Kill | None = None) -> Outcome:
    """Run until every rank has ended. A run may finish before its kill comes."""
    with tempfile.NamedTemporaryFile("r") as output, tempfile.NamedTemporaryFile() as notes:
        journal = Path(notes.name)
        group_size = ranks if ranks > 1 else 0  # 0 is a plain process, as without torchrun
        processes = tiny.start("train", options, output.name, group_size, partial(trace, journal))
        try:
            if kill:
                while processes[0].is_alive() and not is_reached(kill, journal):
                    time.sleep(0.002)
                processes[0].join(kill.delay)
                for victim in kill.victims:
                    processes[victim].kill()
            until_kill = read(journal)

            for process in processes:
                process.join(120)
            statuses = [process.exitcode for process in processes]
            assert None not in statuses, f"a rank hangs: {statuses}\n{output.read()}"
        finally:
            for process in processes:
                process.kill()
                process.join()

        hit = -signal.SIGKILL in statuses
        text = output.read()
        assert hit or set(statuses) == {0}, f"{statuses}\n{text}"
        assert "is damaged" not in text, text
        return Outcome(until_kill if hit else read(journal), hit)


def durations(journal: list[Entry]) -> dict[str, float]:
    """Of the last save of each kind, of the export, and of all that comes before the third step."""
    seconds = {}
    for entry, following in zip(journal, journal[1:]):
        seconds[entry.phase] = following.when - entry.when
    saves = [entry for entry in journal if entry.phase == "save"]
    seconds["start-up"] = saves[1].when - journal[0].when
    return seconds


def lasting_files(folder: Path) -> set[str]:
    """Which checkpoints are left, and the reference file's checksum, depend on the kills."""
    names = os.listdir(folder)
    return {name for name in names if "checkpoint" not in name and not name.startswith("reference")}


def distance(folder: Path, unbroken: Path) -> float:
    """The largest difference in a weight, once the files and the logs are seen to agree."""
    assert lasting_files(folder) == lasting_files(unbroken), os.listdir(folder)
    assert tiny.logged(folder, "step") == tiny.logged(unbroken, "step")
    for loss, wanted in zip(tiny.logged(folder), tiny.logged(unbroken), strict=True):
        assert abs(loss - wanted) < TOLERANCE

    ours = tiny.weights_in(folder)
    theirs = tiny.weights_in(unbroken)
    assert ours.keys() == theirs.keys()
    return max((ours[name] - theirs[name]).abs().max().item() for name in theirs)


def draw_kill(rng: random.Random, phase: str, ranks: int, seconds: float) -> Kill:
    """`seconds` is how long the phase takes in one process. More ranks share the same cores, and take longer."""
    # Ranks that have yet to meet cannot miss each other; ending those is torchrun's work.
    hits_all = phase == "start-up" or rng.random() < 0.5
    victims = list(range(ranks)) if hits_all else [rng.randrange(ranks)]
    nth = rng.randint(1, 3) if phase in ("save", "best") else 1
    return Kill(phase, nth, rng.uniform(0, seconds * ranks), victims)


def kill_and_finish(rng: random.Random, options: dict[str, Any], count: int, seconds: dict[str, float]) -> list[str]:
    """Kill one run up to `count` times, and then let it finish. Returns the phase in which each kill landed."""
    aims = [phase for phase in ("start-up", "save", "best", "export") if phase in seconds]
    phases = [rng.choice(aims) for _ in range(count)]
    # Aiming at the export lets the steps finish, so those kills come last.
    early = [phase for phase in phases if phase != "export"]
    late = [phase for phase in phases if phase == "export"]

    landed = []
    ranks = 1
    for phase in early + late:
        ranks = rng.choice([other for other in RANK_COUNTS if other != ranks])
        outcome = launch(options, ranks, draw_kill(rng, phase, ranks, seconds[phase]))
        if outcome.hit:
            landed.append(outcome.journal[-1].phase)
        if read_json(options["output_dir"] / "run.json").get("finished"):
            break
    launch(options, rng.choice(RANK_COUNTS))
    return landed


def torment(root: Path, model: Path, kills: int, seed: int) -> tuple[Counter[str], list[float]]:
    """Where the kills landed, and each run's distance from the unbroken one."""
    rng = random.Random(seed)
    landed: Counter[str] = Counter()
    distances: list[float] = []
    seconds: dict[str, dict[str, float]] = {}  # of each phase, in each kind's unbroken run
    kinds = cycle(RECIPES)
    while landed.total() < kills:
        kind = next(kinds)
        rows = tiny.make_rows(10, pairs=kind == "dpo")
        data = tiny.write_rows(root / f"{kind}.jsonl", rows)
        options = COMMON | RECIPES[kind] | {"model": model, "data": data, "cache_dir": root / "cache"}
        if kind not in seconds:
            unbroken = launch(options | {"output_dir": root / kind}, ranks=1)
            seconds[kind] = durations(unbroken.journal)

        folder = root / f"run-{len(distances)}"
        count = min(KILLS_A_RUN, kills - landed.total())
        landed.update(kill_and_finish(rng, options | {"output_dir": folder}, count, seconds[kind]))
        distances.append(distance(folder, root / kind))
        best = "".join(f" (the best step is {step})" for step in tiny.logged(folder, "best_step"))
        print(f"{kind}{best}: weights within {distances[-1]:.1e}; {landed.total()} kills so far", flush=True)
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
