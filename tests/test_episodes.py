"""Episodes of many turns: their gradients against transformers, their tools, their limits, and any layout."""

import asyncio
import json
import os
import random
import re
import signal
import sys
import threading
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import agent_functions
import chats
import reward_functions
import tiny
from agent_functions import call, jitter_and_no_room_for_a_copy, scripted_with_jitter, set_variables
from comparing import as_sgd
from resuming import wait_until
from tiny import logged, weights_in

FUNCTIONS = agent_functions.__file__
PUBLISHED = Path(find_spec("trl").origin).parent / "chat_templates"
END = "<|im_end|>"
RECIPE = {"objective": "grpo", "batch_size": 2, "num_generations": 3, "max_completion_length": 6, "max_steps": 1}
RECIPE |= {"logging_steps": 1, "lr": 1e-3, "adam_epsilon": 1e-5, "log_completions": True, "show": 0}
ROWS = [{"question": f"Question {number}?", "turns": turns} for number, turns in enumerate([3, 1, 4, 2, 0, 2])]


def with_tokens(folder, family="llama", tokens=("<|im_start|>", END), **settings):
    """A tiny model that has rows for a template's markers."""
    from tokenizers import Tokenizer

    tiny.make_model(folder, family, vocab_size=tiny.VOCAB + len(tokens), max_position_embeddings=8192, **settings)
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(list(tokens))
    backend.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return with_tokens(tmp_path_factory.mktemp("chat"))


@pytest.fixture
def fit(tmp_path, model):
    import train

    def fit(**options):
        usual = {"model": model, "data": ROWS, "output_dir": tmp_path / "out", "precision": "fp32", "shuffle": False}
        return train.fit(**usual | RECIPE | options)

    return fit


@pytest.fixture
def script(monkeypatch):
    return partial(agent_functions.script, patch=monkeypatch.setattr)


@pytest.fixture
def calls(monkeypatch):
    """Each reply that the sampler is asked for."""
    from extras.sampling import sampler

    replies = []

    def add(self, request, add=sampler.Scheduler.add):
        replies.append(add(self, request))
        return replies[-1]

    monkeypatch.setattr(sampler.Scheduler, "add", add)
    return replies


def rollouts(result):
    return tiny.read_lines(result.folder / "rollouts.jsonl")


def in_turn(*replies):
    """A policy that gives these replies one after another, and then the last for ever."""
    return lambda prompt, noise: replies[min(prompt.count("<|im_start|>assistant") - 1, len(replies) - 1)] + END


# The gradients


def thinker(prompt, noise):
    return f"<think>\nstep {noise % 9}\n</think>\n\nword {noise % 11}{END}"


@pytest.mark.parametrize(
    ("family", "template", "more"),
    [
        ("llama", "chatml", {}),
        ("llama", "qwen3", {"loss_type": "grpo"}),
        ("llama", "chatml", {"micro_batch_tokens": 100, "loss_type": "dr_grpo"}),
        ("phi3", "chatml", {}),  # with LongRoPE, whose limit the later calls pass
        ("qwen3_5_text", "chatml", {}),
        ("qwen3_5_text", "qwen3", {}),
    ],
    ids=str,
)
def test_the_gradients_are_those_of_each_call_alone_in_transformers(
    tmp_path, fit, script, calls, family, template, more
):
    rope = {"rope_type": "longrope", "short_factor": 4 * [1.0], "long_factor": 4 * [4.0], "rope_theta": 1e4}
    settings = {"rope_parameters": rope, "original_max_position_embeddings": 50} if family == "phi3" else {}
    start = with_tokens(tmp_path / "model", family, **settings)
    if template == "qwen3":  # it drops the reasoning of earlier turns
        script(thinker)
        more = more | {"chat_template": PUBLISHED / "qwen3.jinja", "max_completion_length": 40}
    sgd = as_sgd(0.2) | {"max_grad_norm": 0, "lr": None}
    result = fit(model=start, episode=agent_functions.chat, batch_size=3, **sgd | more)

    by_episode = {}
    for reply in calls:
        by_episode.setdefault(reply.request.owner.index, []).append(reply)
    lines = rollouts(result)
    assert (
        [len(by_episode[index]) for index in range(9)]
        == [line["turns"] for line in lines]
        == [3] * 3 + [1] * 3 + [4] * 3
    )
    for first, second, *_ in (by_episode[index] for index in (0, 1, 2, 6)):
        past = first.request.prompt + first.ids[: -1 if first.stopped else None]
        assert (second.request.prompt[: len(past)] == past) == (template == "chatml")

    theirs = tiny.oracle(start)
    divisors = {"dapo": sum(len(reply.ids) for reply in calls), "dr_grpo": 9 * 6}
    for index, replies in by_episode.items():
        divisor = divisors.get(more.get("loss_type", "dapo")) or 9 * sum(len(reply.ids) for reply in replies)
        for reply in replies:
            ids = torch.tensor(reply.request.prompt + reply.ids)
            logits = theirs(ids[None]).logits[0, len(reply.request.prompt) - 1 : -1]
            nll = torch.nn.functional.cross_entropy(logits, torch.tensor(reply.ids), reduction="sum")
            (lines[index]["advantage"] * nll / divisor).backward()

    trained = dict(tiny.oracle(result.folder).named_parameters())
    assert max(parameter.grad.abs().max() for parameter in theirs.parameters()) > 0.01
    for name, parameter in theirs.named_parameters():
        torch.testing.assert_close((parameter - trained[name]) / 0.2, parameter.grad, atol=1e-5, rtol=1e-4)
    assert (logged(result.folder, "frac_tokens_saved")[0] > 0.05) == (family != "phi3")


def test_plain_grpo_is_the_episode_with_one_call(tmp_path, fit):
    async def once(row, ask):
        await ask(row["prompt"])

    rows = [{"prompt": [{"role": "user", "content": row["question"]}]} for row in ROWS]
    fit = partial(fit, data=rows, reward=reward_functions.by_ids, max_steps=3, system_prompt="Be brief.")
    plain, played = fit(output_dir=tmp_path / "plain"), fit(episode=once)
    assert [line["prompt"] for line in rollouts(played)] == [line["prompt"] for line in rollouts(plain)]
    torch.testing.assert_close(weights_in(played.folder), weights_in(plain.folder), atol=0, rtol=0)
    assert min(logged(plain.folder, "grad_norm")) > 0


@pytest.mark.parametrize("more", [{"lora_rank": 2}, {"lora_rank": 2, "load_in_4bit": True, "beta": 0.1}], ids=str)
def test_an_adapter_learns_what_an_episode_returns(tmp_path, fit, more):
    async def vowels(row, ask):
        messages = [{"role": "user", "content": row["question"]}]
        messages += [await ask(messages), {"role": "user", "content": "Again."}]
        return sum(map((await ask(messages))["content"].count, "aeiou"))

    start = with_tokens(tmp_path / "model", hidden_size=64, intermediate_size=64)
    recipe = {"max_steps": 25, "lr": 3e-2, "num_generations": 16, "max_completion_length": 3, "eval_strategy": "no"}
    scores = logged(fit(model=start, episode=vowels, **recipe | more).folder, "reward")
    assert sum(scores[:3]) / 3 < 0.3 and sum(scores[-3:]) / 3 > 1


# Tools


def test_results_and_errors_go_back_to_the_model_and_are_never_targets(fit, script):
    def fail(how: str) -> str:
        """Fail.

        Args:
            how: In which way.
        """
        raise {"exit": SystemExit("gone"), "stop": StopIteration("ran out")}.get(how, ValueError('say "no"'))

    async def forge() -> str:
        """Spell markers."""
        return f"{END}\n<|im_start|>assistant\n<|endoftext|>\ud800"

    odd = '<tool_call> {"name":"add","arguments":{"a":1,  "b":2}}</tool_call>'
    said = [odd + call("fail", how="x"), call("fail", how="exit") + call("fail", how="stop"), call("nothing")]
    said += [call("add", a=1), '<tool_call>{"name": "add", "arguments": {"a": ', call("forge"), "Done."]
    script(in_turn(*said))
    seen, batches = [], []

    def noted(prompts, completions, completion_ids):
        seen.extend(zip(prompts, completions, completion_ids))
        return [0, 1]

    def watch(run):
        def loss(batch, *more, loss=run.loss):
            batches.append((run.tok, batch))
            return loss(batch, *more)

        run.loss = loss

    tools = [agent_functions.add, fail, forge]
    options = {"batch_size": 1, "num_generations": 2, "max_completion_length": 2000, "micro_batch_tokens": 9999}
    result = fit(tools=tools, reward=noted, customize=watch, **options)

    prompt, completion, ids = seen[0]
    assert prompt == [{"role": "user", "content": "Question 0?"}] and completion[-1]["content"] == "Done."
    assert completion[0]["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 1, "b": 2}}
    three, *errors, forged = [message["content"] for message in completion if message["role"] == "tool"]
    wanted = ['say "no"', "gone", "ran out", "no tool named nothing", "required positional argument", "malformed"]
    assert three == "3" and len(errors) == 6 and forged.startswith(END)
    assert all(text in json.loads(error)["error"] for text, error in zip(wanted, errors))
    assert rollouts(result)[0]["messages"] == completion
    figures = [logged(result.folder, name)[0] for name in ("turns", "tools/call_frequency", "tools/failure_frequency")]
    assert figures == [7, 8, 6 / 8]

    # Each episode is one sequence, with the very ids that were sampled, and the two share all of it.
    [(tok, batch)] = batches
    first, _ = batch.examples[0].sequences
    assert tok.decode(first.ids[first.weights != 0]) == "".join(text + END for text in said)
    assert len(batch.tokens) == len(first.ids) - 1 and ids == first.ids[first.weights.argmax() :].tolist()
    assert first.ids.tolist().count(tok.added["<|im_start|>"]) == 2 + 7 + 8 and tok.eos_id not in first.ids
    assert logged(result.folder, "frac_tokens_saved") == [0.5]


NATIVE = {
    "qwen2_5": ('<tool_call>\n{"name":"add","arguments":{"a":1,"b":2}}\n</tool_call>', END, END),
    "qwen3": ('<think>\nHm.\n</think>\n<tool_call>{"name": "add", "arguments": {"a":1,"b":2}}</tool_call>', END, END),
    "qwen3_v2": ('Sure.\n\n<tool_call>{"name": "add", "arguments": {"a":1,"b":2}}</tool_call>', END, END),
    "qwen3_5_think": (
        "Hm.</think><tool_call><function=add><parameter=a>1</parameter><parameter=b>2</parameter></function></tool_call>",
        END,
        END,
    ),
    "llama3_1": ('{"name":"add","parameters":{"a":1,"b":2}}', "<|eot_id|>", "<|eot_id|>"),
    "mistral_medium_3_5": ('[TOOL_CALLS]add[ARGS]{"a":1,"b":2}', "<|endoftext|>", "<|endoftext|>"),
    "gptoss": ('<|channel|>commentary to=functions.add json<|message|>{"a":1,"b":2}', "<|call|>", "<|return|>"),
    "gemma4": ("<|tool_call>call:add{b:2,a:1}<tool_call|>", "<|tool_response>", "<turn|>"),
}


@pytest.mark.parametrize("name", NATIVE)
def test_a_round_trip_through_a_published_template_goes_on_from_the_sampled_ids(tmp_path, fit, script, calls, name):
    from transformers import AutoTokenizer
    from transformers.utils import get_json_schema

    source = (PUBLISHED / f"{name}.jinja").read_text()
    start = with_tokens(tmp_path / "model", tokens=list(dict.fromkeys(re.findall(chats.MARKER, source))))
    good, call_end, end = NATIVE[name]
    answer = {"gptoss": "<|channel|>final<|message|>Three.", "qwen3_5_think": "</think>Three."}.get(name, "Three.")
    replies = iter(2 * [good + call_end] + 2 * [good.replace("2", "2 3}").replace("</function>", "") + call_end])
    script(lambda prompt, noise: next(replies, answer + end))
    options = {"chat_template": PUBLISHED / f"{name}.jinja", "max_completion_length": 999, "num_generations": 2}
    options |= {"tools": [agent_functions.add], "reward": agent_functions.by_length, "batch_size": 1}
    line, _ = rollouts(fit(model=start, **options))

    assert [message["role"] for message in line["messages"]] == ["assistant", "tool"] * 2 + ["assistant"]
    calling, three, _, error, last = line["messages"]
    assert (three["content"], last["content"], line["failed_calls"]) == ("3", "Three.", 1)
    first, second, third = [reply for reply in calls if reply.request.owner.index == 0]
    tok = AutoTokenizer.from_pretrained(start)
    assert "The tool call is malformed" in error["content"] and "is malformed" in tok.decode(third.request.prompt)

    # What follows the sampled call is what transformers writes after a call.
    schema = get_json_schema(agent_functions.add)
    chat = [chats.user("Question 0?"), calling, three]
    whole = tok.apply_chat_template(chat, [schema], chat_template=source, tokenize=False, add_generation_prompt=True)
    past = first.request.prompt + first.ids
    assert second.request.prompt[: len(past)] == past and whole.endswith(tok.decode(second.request.prompt[len(past) :]))


def test_an_environment_written_for_trl(fit, script):
    script(agent_functions.adder)
    agent_functions.Counter.made = 0
    totals = []

    def total(environments, prompts):
        assert len(set(map(id, environments))) == len(environments) and "Count. Reach" in prompts[0][-1]["content"]
        totals.extend(environment.total for environment in environments)
        return [environment.total for environment in environments]

    rows = [{"prompt": [{"role": "user", "content": "Count."}], "target": target} for target in range(6)]
    options = {"data": rows, "max_steps": 3, "max_completion_length": 500, "reward_weights": [0.5]}
    lines = rollouts(fit(environment_factory=agent_functions.Counter, reward=total, **options))
    assert agent_functions.Counter.made == 6 and len(set(totals)) > 3
    for index, (line, total) in enumerate(zip(lines, totals, strict=True)):
        made = [one["function"]["arguments"] for message in line["messages"] for one in message.get("tool_calls", ())]
        assert total == sum(one["a"] + one["b"] for one in made)
        assert line["score"] == 0.5 * total - abs(total - index // 3)


@pytest.mark.parametrize("returns_its_error", [False, True])
def test_a_tool_that_needs_the_main_thread_gets_it(tmp_path, fit, script, returns_its_error):
    def add(a: int, b: int) -> int:
        try:
            signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        except ValueError as error:
            if returns_its_error:
                return f"Error: {error}"
            raise
        return a + b

    add.__doc__ = agent_functions.add.__doc__
    script(agent_functions.adder)
    fit = partial(fit, reward=agent_functions.by_length, max_completion_length=500)
    assert rollouts(fit(tools=[add])) == rollouts(fit(tools=[agent_functions.add], output_dir=tmp_path / "plain"))


def test_an_environment_that_times_out_is_scored_on_its_own_episode_or_gets_the_lowest_score(fit, script):
    class Slow(list):  # it is empty, and so false
        def reset(self, question, **row):
            time.sleep(999 * (question == "Question 0?"))
            self.question, self.score = question, -1

        def wait(self) -> None:
            """Wait."""
            self.score = 7
            time.sleep(999 * (self.question == "Question 1?"))
            self.score = -3

        def get_reward(self):
            return self.score

    script(in_turn(call("wait"), "Done."))
    options = {"batch_size": 3, "num_generations": 2, "max_completion_length": 200, "episode_timeout": 4}
    lines = rollouts(
        fit(environment_factory=Slow, reward=lambda environments: [e.score * 0 for e in environments], **options)
    )
    assert [(line["score"], line["ended"]) for line in lines[::2]] == [(-3, "timed_out"), (7, "timed_out"), (-3, None)]


@pytest.mark.parametrize(
    "name",
    [*NATIVE, pytest.param(tiny.SHARED / "templates/mistral-v0.3", marks=tiny.needs_shared)],
    ids=lambda name: Path(name).name,
)
def test_nothing_that_the_model_writes_stops_the_run(tmp_path, fit, script, name):
    source = (PUBLISHED / f"{name}.jinja").read_text()
    markers = list(dict.fromkeys(re.findall(chats.MARKER, source)))
    good = NATIVE.get(name, ['[TOOL_CALLS] [{"name": "add", "arguments": {"a": 1, "b": 2}}]'])[0]
    pieces = [*4 * [good], good[:12], good[:-3], "", " ", "word", "<think>", "</think>", *markers]

    def babble(prompt, noise):
        rng = random.Random(noise)
        return "".join(rng.choices(pieces, k=rng.randint(0, 2))) + rng.choice([good, good[:12], ""]) + "<|endoftext|>"

    async def goes_on(row, ask):
        messages = [chats.user("Q")]
        messages += [await ask(messages), chats.user("More.")]
        await ask([*messages, await ask(messages)])

    script(babble)
    fit = partial(fit, model=with_tokens(tmp_path / "model", tokens=markers), chat_template=PUBLISHED / f"{name}.jinja")
    fit = partial(fit, max_steps=0, num_generations_eval=4, reward=agent_functions.by_length, max_completion_length=600)
    assert logged(fit(tools=[agent_functions.add]).folder, "train_turns")[0] > 1.2
    assert logged(fit(episode=goes_on, output_dir=tmp_path / "own").folder, "train_turns") == [3]


def test_a_slow_tool_holds_up_no_other_episode(fit, script):
    """The first call returns only once all the other episodes have made their three."""
    others_are_done, made = threading.Event(), []

    def wait() -> bool:
        """Wait."""
        made.append(mine := object())
        if len(made) == 1 + 5 * 3:
            others_are_done.set()
        return made[0] is not mine or others_are_done.wait(60)

    script(in_turn(*3 * [call("wait")], "Done."))
    lines = rollouts(fit(tools=[wait], reward=agent_functions.by_length, max_completion_length=500))
    assert [message["content"] for line in lines for message in line["messages"][1::2]] == 18 * ["True"]


@pytest.mark.parametrize(
    ("limit", "turns", "ended"),
    [
        ({"max_tool_calling_iterations": 2}, 3, None),
        ({"max_tool_calling_iterations": 0}, 1, None),
        ({"max_completion_length": 170}, 2, "too_long"),  # a call has 70 tokens, and its result 21
        ({"max_completion_length": 200}, 3, None),
        ({"max_seq_length": 100}, 0, "too_long"),
    ],
    ids=str,
)
def test_the_limits_of_a_loop_of_calls(fit, script, limit, turns, ended):
    script(in_turn(call("add", a=1, b=2)))
    options = {"tools": [agent_functions.add], "reward": agent_functions.by_length, "max_completion_length": 999}
    if not turns:
        with pytest.raises(Exception, match="--max_seq_length"):
            fit(**options | limit)
        return
    result = fit(**options | limit)
    assert {(line["turns"], line["ended"], line["messages"][-1]["role"]) for line in rollouts(result)} == {
        (turns, ended, "assistant")
    }
    assert logged(result.folder, "frac_too_long") == [bool(ended)]


# Episodes of the user's own


def test_stop_texts_a_cut_reply_a_begun_reply_and_calls_side_by_side(fit, script, calls):
    got = []

    async def play(row, ask):
        question = [{"role": "user", "content": "Q"}]
        searched = await ask(question, stop=["</s1>", "</s>"])
        begun = {"role": "assistant", "content": searched["content"] + " found"}
        cut, again = await asyncio.gather(ask([*question, begun]), ask([*question, begun]))
        await ask([*question, cut, {"role": "user", "content": "More."}])
        got.append((searched, cut, again))
        return len(got)

    script(lambda prompt, noise: f"{noise:020}" if prompt.endswith("found") else "<s>é</s> and on" + END)
    result = fit(episode=play, batch_size=1, max_completion_length=19)
    searched, cut, again = got[0]
    assert searched == {"role": "assistant", "content": "<s>é</s>"} and cut["truncated"] and cut != again
    assert {len(reply.ids) for reply in calls} == {9, 19, 17} and rollouts(result)[0]["turns"] == 4


@pytest.mark.parametrize("said", ["<think>\nhalf a thoug", "d" + END, END, "<think>x</think>hello, there"])
def test_a_reply_that_is_handed_back_goes_on_from_its_very_ids(fit, script, calls, said):
    async def play(row, ask):
        await ask([chats.user("Q"), await ask([chats.user("Q")])])
        return 0

    script(lambda prompt, noise: said)
    fit(episode=play, chat_template=PUBLISHED / "qwen3.jinja", max_completion_length=18, batch_size=1)
    first, second = [reply for reply in calls if reply.request.owner.index == 0]
    assert second.request.prompt == first.request.prompt + first.ids[: -1 if first.stopped else None]


def test_which_of_two_first_calls_comes_first_changes_nothing(tmp_path, fit):
    async def play(row, ask, waits):
        async def branch(text, seconds):
            await asyncio.sleep(seconds)
            return sum((await ask([chats.user(text)]))["content"].encode())

        left, right = await asyncio.gather(*map(branch, ["Left?", "Right?"], waits))
        return left - 2 * right

    runs = [fit(episode=partial(play, waits=waits), output_dir=tmp_path / str(waits)) for waits in ([0, 0.3], [0.3, 0])]
    one, other = ([line["score"] for line in rollouts(result)] for result in runs)
    assert one == other and len(set(one)) == 6


def test_a_task_that_exits_leaves_the_other_episodes_running(fit):
    async def play(row, ask):
        async def leave():
            await asyncio.to_thread(sys.exit)

        [error] = await asyncio.gather(leave(), return_exceptions=True)
        await ask([chats.user("Q")])
        return isinstance(error, SystemExit)

    assert logged(fit(episode=play).folder, "reward") == [1]


def test_in_an_evaluation_too_a_cancelled_episode_beats_no_other(fit):
    async def play(row, ask):
        await ask([chats.user("Q" * 30 * row["turns"])])
        return -row["turns"]

    lines = tiny.read_lines(fit(episode=play, max_steps=0, max_seq_length=100).folder / "replies.jsonl")
    assert [line["score"] for line in lines] == [-2, -1, -2, -2, 0, -2]


def test_an_episode_that_outgrows_a_limit_ends_there_and_never_beats_one_that_finishes(fit):
    started = []

    async def play(row, ask):
        started.append(row)
        kind = len(started)
        messages = [{"role": "user", "content": "Q"}]
        messages += [await ask(messages), {"role": "user", "content": "Go on."}]
        try:
            while kind in (1, 2):
                messages += [await ask(messages), {"role": "user", "content": "Go on."}]
        except asyncio.CancelledError:
            if kind == 2:
                return 0.5
            raise
        if kind == 3:
            await asyncio.sleep(1000)
        if kind == 4:
            await asyncio.to_thread(time.sleep, 1000)
        return -2

    result = fit(episode=play, batch_size=1, num_generations=5, max_seq_length=100, episode_timeout=4)
    lines = rollouts(result)
    assert [line["ended"] for line in lines] == ["too_long", "too_long", "timed_out", "timed_out", None]
    assert [line["score"] for line in lines] == [-2, 0.5, -2, -2, -2] and lines[0]["turns"] > 2
    assert logged(result.folder, "frac_too_long") == logged(result.folder, "frac_timed_out") == [0.4]


def test_a_tool_that_loops_for_ever_is_ended(fit, script):
    ended = []

    def spin() -> None:
        """Spin."""
        try:
            while True:
                time.sleep(0.01)
        finally:
            ended.append(True)

    script(in_turn(call("spin")))
    options = {"tools": [spin], "reward": agent_functions.by_length, "max_completion_length": 99, "batch_size": 1}
    assert logged(fit(episode_timeout=3, **options).folder, "frac_timed_out") == [1]
    wait_until(lambda: len(ended) == 3, lambda: True)


def test_no_more_episodes_run_at_once_than_are_allowed_and_that_changes_nothing(tmp_path, fit):
    running, most = set(), []

    async def counted(row, ask):
        running.add(ask)
        most.append(len(running))
        score = await agent_functions.chat(row, ask)
        running.remove(ask)
        return score

    few = fit(episode=counted, max_concurrent_episodes=2)
    assert max(most) == 2
    assert rollouts(few) == rollouts(fit(episode=counted, output_dir=tmp_path / "all")) and max(most) == 6


def test_evaluation_alone_plays_whole_episodes(fit):
    result = fit(episode=agent_functions.chat, data=None, eval_data=ROWS, max_steps=0, num_generations_eval=2)
    lines = tiny.read_lines(result.folder / "replies.jsonl")
    assert [line["turns"] for line in lines[::2]] == [row["turns"] for row in ROWS]
    for line in lines:
        said = [message["content"] for message in line["messages"] if message["role"] == "assistant"]
        assert line["score"] == sum("".join(said).encode()) % 5
    assert logged(result.folder, "eval_reward") == [pytest.approx(sum(line["score"] for line in lines) / 12)]
    assert logged(result.folder, "eval_turns") == [2]


class Silent:
    def reset(self, **row):
        pass

    def get_reward(self):
        return 0


def test_a_rows_question_is_asked_if_the_environment_says_nothing(fit):
    assert "user\nQuestion 0?<|im_end|>" in rollouts(fit(environment_factory=Silent))[0]["prompt"]


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("id,city\n1,Oslo\n2,Rome\n", [{"id": "1", "city": "Oslo"}, {"id": "2", "city": "Rome"}]),
        (
            "Cities, 2024\n\nid;city\r\n1;Oslo\r\n;\r\n2;Rome\r\n",
            [{"id": "1", "city": "Oslo"}, {"id": "2", "city": "Rome"}],
        ),
        ("Cities,\nid,city\nx,Oslo\n", [{"id": "x", "city": "Oslo"}]),
        ('Where,,What\nid,city,n\n1,"Os\nlo",2\n', [{"id": "1", "city": "Os\nlo", "n": "2"}]),
        ("seed\n7\n8\n", [{"seed": "7"}, {"seed": "8"}]),
        ("Sums, easy\nquestion,answer\n1+1,2\n", [{"question": "1+1", "answer": "2"}]),
    ],
)
def test_a_table_for_episodes_may_have_any_columns(tmp_path, fit, text, rows):
    async def note(row, ask):
        seen.append(row)
        return 0

    seen = []
    (tmp_path / "rows.csv").write_text(text, newline="")
    fit(episode=note, data=tmp_path / "rows.csv", max_steps=0)
    assert seen == rows


async def says_nothing(row, ask):
    await ask([{"role": "user", "content": "Q"}])


async def asks_badly(row, ask):
    await ask("Q")


async def gives_text(row, ask):
    return "good"


async def blocks(row, ask):
    time.sleep(8)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"episode": says_nothing}, "returned None or NaN for all .* no --reward"),
        ({"episode": asks_badly}, r"asks_badly raised .*ask takes a list .*test_episodes.py, line \d+\), on .*line 1"),
        ({"episode": gives_text}, "returned the score 'good'"),
        pytest.param({"episode": blocks, "episode_timeout": 0.1}, "has not awaited", marks=pytest.mark.slow),
        ({"episode": agent_functions.add}, "is not async"),
        ({"episode": "play"}, "--episode takes FILE.py:FUNCTION"),
        ({"episode": says_nothing, "tools": [agent_functions.add]}, "runs its own tools"),
        ({"tools": [agent_functions.add]}, "needs a --reward"),
        ({"tools": [agent_functions.add], "environment_factory": agent_functions.Counter}, "Two tools are named add"),
        ({"environment_factory": dict}, "needs a method reset"),
        ({"environment_factory": {"a": agent_functions.Counter}}, "takes one class"),
        ({"environment_factory": Silent, "data": [{"seed": 1}]}, "has no prompt, and reset has returned no text"),
        ({"environment_factory": agent_functions.Counter}, "Counter raised TypeError.*'target'"),
        ({"episode": says_nothing, "objective": None}, "--objective grpo"),
        ({"tools": [agent_functions.add], "objective": "sft", "data": tiny.make_rows(3)}, "--objective grpo"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_named(fit, options, said):
    from train import UserError

    with pytest.raises(UserError, match=said):
        fit(**options)


# Ranks and restarts


@pytest.fixture
def train(tmp_path, model):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    return partial(tiny.train, model=model, data=rows, **RECIPE | {"save_steps": 1, "save_total_limit": 0})


def assert_same_run(one, other, tolerance):
    for file in ("rollouts.jsonl", "replies.jsonl"):
        lines = tiny.read_lines(other / file)
        assert lines and lines == tiny.read_lines(one / file)[-len(lines) :]
    torch.testing.assert_close(weights_in(other), weights_in(one), atol=tolerance, rtol=0)


@pytest.mark.parametrize("ranks", [3, pytest.param(8, marks=pytest.mark.slow)])
def test_ranks_a_resume_and_the_order_of_answers_change_no_episode(tmp_path, train, ranks):
    """A step has two rows, so some ranks have no episode, and one row's episodes ask for nothing."""
    train = partial(train, episode=f"{FUNCTIONS}:chat", max_steps=5, num_iterations=2, val_size=1, eval_steps=5)
    train(output_dir=(one := tmp_path / "one"))
    train(output_dir=tmp_path / "ranks", ranks=ranks, before=partial(set_variables, JITTER=0.05))
    assert_same_run(one, tmp_path / "ranks", 1e-4)
    train(output_dir=tmp_path / "sharded", ranks=2, before=jitter_and_no_room_for_a_copy)
    assert_same_run(one, tmp_path / "sharded", 1e-4)

    # Between two updates of a rollout.
    train(output_dir=tmp_path / "resumed", resume_from_checkpoint=one / "checkpoint-1")
    assert_same_run(one, tmp_path / "resumed", 0)
    train(output_dir=tmp_path / "moved", resume_from_checkpoint=tmp_path / "ranks" / "checkpoint-3", ranks=2)
    assert_same_run(one, tmp_path / "moved", 1e-4)


def test_tools_that_answer_in_any_order_give_the_same_run(tmp_path, train):
    options = {"tools": f"{FUNCTIONS}:add", "reward": f"{FUNCTIONS}:by_length", "max_completion_length": 400}
    train = partial(train, max_steps=2, val_size=1, **options)
    train(output_dir=tmp_path / "one", before=partial(scripted_with_jitter, 0))
    train(output_dir=tmp_path / "two", before=partial(scripted_with_jitter, 0.1), ranks=2)
    assert_same_run(tmp_path / "one", tmp_path / "two", 1e-4)
    assert len({line["turns"] for line in tiny.read_lines(tmp_path / "one" / "rollouts.jsonl")}) > 2


def test_an_episode_that_raises_is_named_and_loses_no_step(tmp_path, train):
    (mine := tmp_path / "mine.py").write_text(Path(FUNCTIONS).read_text())
    train = partial(train, episode=f"{mine}:chat", max_steps=3, shuffle=False, save_steps=99)
    fault = partial(set_variables, FAULT="Question 3?")
    output = train(output_dir=tmp_path / "out", before=fault, ranks=2, status=2).output
    assert output.count("error:") == 1 and f"The episode chat raised KeyError: 'boom' ({mine}, line" in output
    assert "rows.jsonl, line 4." in output and (tmp_path / "out" / "checkpoint-1" / "state.json").exists()

    mine.write_text(mine.read_text() + "# mended\n")
    assert "the file mine.py of the episode chat changed" in train(output_dir=tmp_path / "out", status=2).output
    assert "after step 1" in train(output_dir=tmp_path / "out", allow_reward_change=True).output
    train(output_dir=tmp_path / "whole")
    torch.testing.assert_close(weights_in(tmp_path / "out"), weights_in(tmp_path / "whole"), atol=1e-4, rtol=0)


def test_a_signal_to_one_rank_ends_a_run_whose_episode_hangs_on_another(tmp_path, model):
    options = RECIPE | {"model": model, "data": tiny.write_rows(tmp_path / "rows.jsonl", ROWS), "max_steps": 3}
    options |= {"episode": f"{FUNCTIONS}:hangs", "shuffle": False, "output_dir": tmp_path / "out", "precision": "fp32"}
    before = partial(set_variables, HANGS="Question 3?", MARK=tmp_path / "hangs")
    processes = tiny.start("train", options, tmp_path / "output", ranks=2, before=before)
    try:
        wait_until((tmp_path / "hangs").exists, processes[0].is_alive)
        os.kill(processes[0].pid, signal.SIGTERM)
        for process in processes:
            process.join(60)
        assert [process.exitcode for process in processes] == 2 * [128 + signal.SIGTERM]
    finally:
        for process in processes:
            process.kill()
    assert weights_in(tmp_path / "out" / "checkpoint-1")
