"""Teach a small model to look people up. The answers are in no text, so only the right tool can give them.

python examples/tool_use.py [--seed 1] [--output_dir DIR]

A short supervised start shows the form of a call, with other tools, but in three of four rows the assistant gives up.
GRPO then has to teach the model to call, and to choose among three new tools. It is scored on people that neither stage
has seen.
"""

import argparse
import random
import sys
from itertools import cycle, product
from pathlib import Path
from typing import Any
from zlib import crc32

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the folder of train.py

import train
from extras.agents import schemas


def room(name: str) -> int:
    """Find a person's room.

    Args:
        name: The person.
    """
    return 100 + crc32(f"room of {name}".encode()) % 900


def phone(name: str) -> int:
    """Find a person's phone.

    Args:
        name: The person.
    """
    return 100 + crc32(f"phone of {name}".encode()) % 900


def badge(name: str) -> int:
    """Find a person's badge.

    Args:
        name: The person.
    """
    return 100 + crc32(f"badge of {name}".encode()) % 900


QUESTIONS = {
    room: "Which room is {} in?",
    phone: "Give me the phone number of {}.",
    badge: "{} lost a badge. What was its number?",
}
TOOLS = list(QUESTIONS)
OTHER_TOOLS = ["age", "height", "score", "salary", "rank", "seat", "locker", "team", "floor", "desk", "car", "shift"]


def task_row(name: str, tool: Any) -> dict[str, Any]:
    return {"prompt": [{"role": "user", "content": QUESTIONS[tool].format(name)}], "answer": tool(name)}


def supervised_row(name: str, tool: str, result: int | None) -> dict[str, Any]:
    """With no result, the assistant gives up and calls nothing."""
    call = {"type": "function", "function": {"name": tool, "arguments": {"name": name}}}
    messages: list[dict[str, Any]] = [{"role": "user", "content": f"Look up {name}."}]
    if result:
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "content": str(result)})
    messages.append({"role": "assistant", "content": str(result or "I do not know.")})

    schema = schemas.of(room)
    schema["function"] |= {"name": tool, "description": f"Find a person's {tool}."}
    return {"messages": messages, "tools": [schema]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--output_dir", type=Path, help="by default runs/tool_use-SEED")
    parser.add_argument("--max_steps", type=int, default=15)
    arguments = parser.parse_args()
    folder = arguments.output_dir or Path(f"runs/tool_use-{arguments.seed}")

    rng = random.Random(arguments.seed)
    names = ["".join(parts).title() for parts in product("bdklmnrst", "aeiou", "dlmnrv", "aio")]  # made up
    rng.shuffle(names)
    results = [rng.randrange(100, 1000) for _ in range(60)] + 180 * [None]
    shown = list(map(supervised_row, names, cycle(OTHER_TOOLS), results))
    tasks = [task_row(name, TOOLS[index % 3]) for index, name in enumerate(names[len(shown) :])]

    start = train.fit(
        model=arguments.model,
        chat_template="chatml",  # this model's own template has no tools
        data=shown,
        batch_size=16,
        lr=2e-4,
        seed=arguments.seed,
        output_dir=folder / "start",
    ).folder
    result = train.fit(
        model=start,
        objective="grpo",
        tools=TOOLS,
        reward="number",
        data=tasks[60:],
        eval_data=tasks[:60],
        max_completion_length=64,
        batch_size=6,
        max_steps=arguments.max_steps,
        eval_steps=15,
        logging_steps=5,
        lr=3e-5,
        seed=arguments.seed,
        output_dir=folder / "grpo",
    )
    print("eval_reward:", *(f"{line['eval_reward']:.2f}" for line in result.metrics if "eval_reward" in line))


if __name__ == "__main__":
    main()
