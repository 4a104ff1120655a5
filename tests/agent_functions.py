"""Episodes, tools and environments for the tests, and a way to put words in a random model's mouth."""

import asyncio
import json
import os
import random
import sqlite3
import time

import torch

from extras.sampling import next_token, sampler
from support import budget
from support.rows import tokenizer


def script(policy, patch=setattr):
    """Make the sampler reply `policy(prompt, noise)`, a text or ids. All else that it does stays real."""
    planned, toks = {}, []

    def load(*arguments, load=tokenizer.load):
        toks.append(load(*arguments))
        return toks[-1]

    def add(self, request, add=sampler.Scheduler.add):
        said = policy(toks[0].decode(request.prompt), request.noise)
        planned[request.noise] = request.prompt + (toks[0].encode_parts([said])[0] if isinstance(said, str) else said)
        return add(self, request)

    def choose(logits, tokens, position, noise, rule):
        chosen = [(planned.get(key, [])[at + 1 :] or [0])[0] for key, at in zip(noise.tolist(), position.tolist())]
        return next_token.Choice(torch.tensor(chosen), torch.zeros(len(chosen)))

    patch(tokenizer, "load", load)
    patch(sampler.Scheduler, "add", add)
    patch(next_token, "choose", choose)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def adder(prompt, noise):
    """Call `add` up to three times, by the noise, and then repeat the last result."""
    if noise % 4 and prompt.count("<|im_start|>tool") < 3:
        return call("add", a=noise % 7, b=noise % 5) + "<|im_end|>"
    return prompt.rpartition("tool\n")[2][:2] + "<|im_end|>"


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: One.
        b: The other.
    """
    time.sleep(random.random() * float(os.environ.get("JITTER", 0)))
    return a + b


def by_length(completions):
    return [len(json.dumps(messages)) % 7 for messages in completions]


async def chat(row, ask):
    """A random model's own words, for a number of turns that varies."""
    messages = [{"role": "user", "content": row["question"]}]
    total = 0
    for turn in range(row["turns"]):
        reply = await ask(messages)
        await asyncio.sleep(random.random() * float(os.environ.get("JITTER", 0)))
        total += sum(reply["content"].encode())
        messages += [reply, {"role": "user", "content": f"Go on, {turn}."}]
        if os.environ.get("FAULT") == row["question"]:
            raise KeyError("boom")
    return total % 5


async def hangs(row, ask):
    await ask([{"role": "user", "content": row["question"]}])
    if os.environ.get("HANGS") == row["question"]:
        open(os.environ["MARK"], "w").close()
        await asyncio.to_thread(time.sleep, 1000)
    return random.random()


class Counter:
    """Written as for TRL. A connection to SQLite works only in the thread that made it."""

    made = 0

    def __init__(self):
        Counter.made += 1
        self.database = sqlite3.connect(":memory:")

    def reset(self, target, **row):
        self.total = 0
        self.target = target
        return f" Reach {target}."

    def add(self, a: int, b: int) -> int:
        """Add two numbers to the total.

        Args:
            a: One.
            b: The other.
        """
        [[self.total]] = self.database.execute("select ? + ? + ?", (self.total, a, b))
        return self.total

    def get_reward(self):
        [[distance]] = self.database.execute("select abs(? - ?)", (self.total, self.target))
        return -distance

    def _hidden(self):
        raise AssertionError


class Talker:
    """An owner that asks again after each reply: with the reply and more text, or now and then with an edited past."""

    def __init__(self, number):
        self.rng = random.Random(number)
        self.turns_left = self.rng.randint(1, 4)
        self.start = list(range(50, 62)) + [number // 2] * self.rng.choice([1, 1, 70])

    def request(self, before=None):
        prompt = before.request.prompt + before.ids if before else self.start
        if before and self.rng.random() < 0.25:
            prompt = prompt[:-4]
        prompt = prompt + self.rng.choices(range(200), k=self.rng.choice([0, 1, 2, 20, 70]) if before else 0)
        self.turns_left -= 1
        return sampler.Request(prompt, self.rng.getrandbits(32), self.rng.randint(1, 12), owner=self)


def talk(model, pace, count=9):
    """Return all the replies. Some owners ask again only several passes later, as after a slow tool."""
    rule = next_token.Rule(tuple(range(240, 257)), 257, temperature=1.0)
    scheduler = sampler.Scheduler(model, rule, pace=pace, expected=count)
    due = {0: [Talker(number).request() for number in range(count)]}
    finished, now, rng = [], 0, random.Random(0)
    with torch.no_grad():
        while due or scheduler.has_work():
            for request in due.pop(now, []):
                scheduler.add(request)
            now += 1
            for reply in scheduler.advance():
                finished.append(reply)
                if reply.request.owner.turns_left:
                    due.setdefault(now + rng.choice([0, 0, 5]), []).append(reply.request.owner.request(reply))
                else:
                    scheduler.forget(reply.request.owner)
    return finished


def set_variables(**values):
    os.environ.update({name: str(value) for name, value in values.items()})


def scripted_with_jitter(seconds):
    script(adder)
    set_variables(JITTER=seconds)


def jitter_and_no_room_for_a_copy():
    def then_run_out(*arguments, fit=budget.fit):
        fitted = fit(*arguments)
        budget.free_bytes = lambda device: 150_000
        return fitted

    budget.fit = then_run_out
    set_variables(JITTER=0.03)
