"""A GRPO run resumes only on the rewards and the rows that it began with, and stops if a reward gives no scores."""

import os
import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch

import reward_functions
import tiny
from extras.methods import fingerprints
from tiny import weights_in
from train import UserError, fit

ROWS = [{"prompt": f"{n}?", "answer": "e", "level": n, "note": "old"} for n in range(4)]
SECRET = "hunter2-is-secret"


@pytest.fixture
def train(tmp_path, llama):
    recipe = {"objective": "grpo", "batch_size": 2, "max_completion_length": 2, "max_steps": 2, "lr": 1e-3}
    return partial(fit, model=llama, data=ROWS, precision="fp32", save_steps=1, output_dir=tmp_path / "out", **recipe)


@pytest.fixture
def resume(tmp_path, train):
    """Go on in a folder that has only the first checkpoint, as after a stop."""

    def resume(output_dir=tmp_path / "resumed", **options):
        shutil.copytree(tmp_path / "out" / "checkpoint-1", output_dir / "checkpoint-1", dirs_exist_ok=True)
        return train(output_dir=output_dir, **options)

    return resume


def modulo(completion_ids, level, divisor=7, url=""):
    return [sum(ids) % divisor for ids in completion_ids]


def test_a_changed_column_is_refused_if_it_reaches_a_reward(train, resume):
    rewards = ["contains", modulo]
    train(reward=rewards)
    with pytest.raises(UserError, match="the answer key of the training rows changed"):
        resume(reward=rewards, data=[*ROWS[:3], ROWS[3] | {"answer": "f"}])
    with pytest.raises(UserError, match="the column 'level' of the training rows changed"):
        resume(reward=rewards, data=[*ROWS[:3], ROWS[3] | {"level": 9}])
    resume(reward=rewards, data=[row | {"note": "new"} for row in ROWS])


def test_a_changed_file_is_refused_unless_that_is_allowed(tmp_path, train, resume):
    (tmp_path / "divisors.py").write_text("SEVEN = 7\n")
    path = tmp_path / "mine.py"
    path.write_text(
        "def f(completion_ids):\n    import divisors\n    return [ids[0] % divisors.SEVEN for ids in completion_ids]\n"
    )
    train(reward=f"{path}:f")
    for changed in (tmp_path / "divisors.py", path):
        text = changed.read_text()
        changed.write_text(text.replace("7", "8").replace("[0]", "[-1]"))
        with pytest.raises(UserError, match=f"the file {changed.name} of the reward f changed"):
            resume(reward=f"{path}:f")
    assert resume(reward=f"{path}:f", allow_reward_change=True).metrics[-1]["step"] == 2


def test_a_repeat_accepts_only_the_change_that_its_command_names(tmp_path, train):
    data = tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    path = tmp_path / "mine.py"
    path.write_text("def f(completion_ids, answer):\n    return [ids[0] % 7 for ids in completion_ids]\n")
    reward = f"{path}:f"
    repeat = partial(fit, config=train(data=data, reward=reward).folder / "run.json", output_dir=tmp_path / "again")

    path.write_text(path.read_text().replace("7", "8"))
    for unrelated in ({"data": data}, {"max_completion_length": 3}):
        with pytest.raises(UserError, match=r"the file mine.py of the reward f changed.*give --reward to"):
            repeat(**unrelated)
    tiny.write_rows(data, [row | {"answer": "f"} for row in ROWS])
    with pytest.raises(UserError, match=r"the training data differs.*give --data to"):
        repeat(reward=reward)
    assert repeat(reward=reward, data=data).metrics[-1]["step"] == 2


def test_other_arguments_are_refused_and_none_is_stored(tmp_path, train, resume):
    train(reward=partial(modulo, divisor=5, url=SECRET))
    with pytest.raises(UserError, match="the argument 'divisor' of the reward modulo changed"):
        resume(reward=partial(modulo, divisor=6, url=SECRET))
    assert not [path for path in tmp_path.glob("out/**/*.json") if SECRET in path.read_text()]


def test_what_a_reward_changes_by_itself_is_no_change(tmp_path, train, resume):
    class Counting:
        def __init__(self):
            self.calls = 0

        def __call__(self, completion_ids):
            self.calls += 1
            self.last = completion_ids
            seen.append(object())
            return reward_functions.by_ids(completion_ids)

    seen = []
    reward = Counting()
    train(reward=reward)
    resume(reward=reward)
    resume(reward=Counting(), output_dir=tmp_path / "fresh")
    torch.testing.assert_close(weights_in(tmp_path / "resumed"), weights_in(tmp_path / "out"), atol=0, rtol=0)


NOTEBOOK = """
import dataclasses, enum, functools, logging, os, pathlib, random, re, tempfile, threading, types
import numpy, torch
from os import environ

LIMIT = 101
WORDS = {"red", "green", "blue", "w102"}
PATTERN = re.compile("x" * 300 + "103")
TABLE = numpy.arange(2000) + 104
MODEL = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.constant_(MODEL.weight, 105)
SETTINGS = types.SimpleNamespace(path=pathlib.Path("/106"), lengths={word: 1 for word in WORDS}, api_key=os.urandom(9))
HANDLES = [threading.Lock(), logging.getLogger().info, random.Random(), tempfile.TemporaryFile(), object(), environ]
HANDLES.append(HANDLES)

@functools.cache
def helper(text):
    return text in {"a", "b", "c", "107"}

class Kind(enum.Enum):
    ONE = 108

@dataclasses.dataclass(slots=True)
class Judge:
    weight: int
    def __call__(self, completions):
        return self.more + 109
    @property
    def more(self):
        return 110

def make(scale):
    def reward(completions, least=111, *, judge=Judge(112)):
        return [lambda: (LIMIT, WORDS, PATTERN, TABLE, MODEL, SETTINGS, HANDLES, helper, Kind.ONE, scale, 113)]
    return reward

rewards = [functools.partial(make(114), least=115), Judge(116), Judge(117).__call__, lambda completions: 118]
"""
PRINT = """
from extras.methods import fingerprints
print([sorted(fingerprints.of_function("f", reward).items()) for reward in rewards])
"""


def fingerprints_in(text):
    cell = {"__name__": "a_notebook"}
    exec(text, cell)
    return [sorted(fingerprints.of_function("f", reward).items()) for reward in cell["rewards"]]


@pytest.mark.parametrize("number", range(101, 119))
def test_each_value_that_a_notebooks_function_uses_counts(number):
    assert fingerprints_in(NOTEBOOK) == fingerprints_in("\n\n" + NOTEBOOK)
    assert fingerprints_in(NOTEBOOK) != fingerprints_in(NOTEBOOK.replace(str(number), "999"))


@pytest.mark.slow
def test_another_process_has_the_same_fingerprints():
    environment = os.environ | {"PYTHONHASHSEED": "12345"}
    printed = subprocess.check_output([sys.executable, "-c", NOTEBOOK + PRINT], env=environment, cwd=tiny.ROOT)
    assert printed.decode().strip() == str(fingerprints_in(NOTEBOOK))


@pytest.mark.parametrize(
    ("names", "steps", "said", "taken"),
    [
        (["never"], 1, "never gave None or NaN for all", 0),
        (["never"], 999, "never gave None or NaN for all", 1),
        (["by_ids", "never"], 999, "--reward never gave None or NaN for all", 1),
    ],
)
def test_a_reward_that_never_scores_stops_the_run(tmp_path, train, names, steps, said, taken):
    with pytest.raises(UserError, match=said):
        train(reward=[getattr(reward_functions, name) for name in names], max_steps=steps, logging_steps=1)
    assert not list(tmp_path.glob("out/*.safetensors")) and len(tiny.logged(tmp_path / "out")) == taken


def test_a_resume_remembers_which_rewards_have_scored(train, resume):
    def at_first(completions, trainer_state):
        return [None if trainer_state.global_step else 1] * len(completions)

    train(reward=[reward_functions.by_ids, at_first])
    assert weights_in(resume(reward=[reward_functions.by_ids, at_first]).folder)


def test_a_short_trial_with_equal_scores_is_exported(train, capsys):
    assert weights_in(train(reward=reward_functions.constant).folder)
    assert "For 2 steps nothing has been learned" in capsys.readouterr().err


def test_a_reward_that_falls_silent_stops_the_run(tmp_path, train):
    def judge(completion_ids, trainer_state):
        return [None if trainer_state.global_step else sum(ids) for ids in completion_ids]

    rows = [{"prompt": f"{n}?"} for n in range(32)]
    with pytest.raises(UserError, match="the last 64 prompts"):
        train(reward=judge, data=rows, batch_size=32, num_generations=2, max_completion_length=1, max_steps=9)
    assert weights_in(tmp_path / "out" / "checkpoint-2")
