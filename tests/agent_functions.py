"""Episodes, tools and environments for the tests, and a way to put words in a random model's mouth."""

import asyncio
import json
import os
import random
import sqlite3
import time


def script(policy, patch=setattr):
    """Make the sampler reply `policy(prompt, noise)`, a text or ids. All else that it does stays real."""
    import torch

    from extras.sampling import next_token, sampler
    from support.rows import tokenizer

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
