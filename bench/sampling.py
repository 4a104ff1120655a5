"""The sampler beside transformers' `generate`, and a GRPO step beside TRL's GRPOTrainer without vLLM, in one run.

python bench/sampling.py --data DIR [--parts sampling grpo] [--precision bf16] [--rounds 4]

DIR holds bench/gsm8k_train.jsonl, whose questions are the prompts. Both sides sample at temperature 1 with no cut, so
replies end where the model ends them. Speed counts the replies' own tokens. The peer gets plaintune's malloc settings.
Under GRPO plaintune has the defaults of a long run, so it compiles, and the first step is not timed. On a CPU the
contenders take turns.
"""

import argparse
import gc
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import turns
from compare import flags
from turns import Job

from support.command_line import parse

REPLIES = 8  # to each prompt


def arbitrary(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that gives nearly every reply an advantage, so that plaintune can skip next to nothing."""
    return [float(sum(ids) % 5) for ids in completion_ids]


def look(key: str) -> str:
    """Look a key up.

    Args:
        key: Some words.
    """
    return key + "....."  # for episodes.py, where that makes 32 tokens


def _with_a_tool(job: Job) -> dict[str, Any]:
    """Return the keywords that both sides take for it."""
    return {"tools": [look], "max_tool_calling_iterations": job["rounds_of_calls"]} if "rounds_of_calls" in job else {}


def our_sampling(job: Job) -> Job:
    gc.set_threshold(100_000)  # as the scripts do
    import model_utils
    from extras.sampling import next_token, sampler, sampling_copy
    from support import budget, hardware, hub, process
    from support.models import model_files
    from support.rows import tokenizer

    device, options = hardware.settle(parse(flags(job["options"] | job.get("changes", {}))))
    origin = hub.locate(options, weights=True)
    tok = tokenizer.load(origin.tokenizer, origin.config, options)
    rule = next_token.Rule(tuple(model_files.stop_ids(origin, tok)), tok.size, temperature=1.0)
    with process.keeping_freed_memory(device):
        model = model_utils.load_frozen(origin, tok, options, device)
        if device.type == "cuda" or not options.compile:
            sampling_copy.pack(model, device)
        clock = turns.Clock(job)
        workspace = sampler.Workspace()
        tokens = []
        prompts = [prompt for prompt in job["prompts"] for _ in range(REPLIES)]
        for round, limit in enumerate(_limits(job)):
            requests = [sampler.Request(ids, next_token.noise_key(round, n), limit) for n, ids in enumerate(prompts)]
            clock.begin()
            replies = sampler.finished(
                sampler.sample(model, requests, rule, bool(options.compile), workspace=workspace)
            )
            clock.end()
            tokens.append(sum(len(reply.ids) for reply in replies))
        return {"seconds": clock.seconds, "tokens": tokens, "peak": budget.peak_mib(device)}


def _limits(job: Job) -> list[int]:
    """Of the replies in each round. The first only warms up."""
    return [4] + [job["limit"]] * (job["steps"] - 1)


def their_sampling(job: Job) -> Job:
    import torch
    import transformers

    from support import budget, process
    from support.models import weights

    options = job["options"]
    device = torch.device(options["device"])
    with process.keeping_freed_memory(device):
        dtype = weights.DTYPES[options["precision"]]
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(options["model"], dtype=dtype)
        model.to(device)
        given = model.generation_config.eos_token_id
        stops = given if isinstance(given, list) else [given]
        stop = stops[0]
        width = max(map(len, job["prompts"]))
        ids = torch.tensor([[stop] * (width - len(one)) + one for one in job["prompts"]], device=device)
        mask = torch.tensor([[0] * (width - len(one)) + [1] * len(one) for one in job["prompts"]], device=device)
        settings = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "num_return_sequences": REPLIES}
        settings |= {"pad_token_id": stop, "eos_token_id": stops, "attention_mask": mask}
        torch.manual_seed(0)
        clock = turns.Clock(job)
        tokens = []
        ends = set(stops)
        for limit in _limits(job):
            clock.begin()
            rows = model.generate(ids, max_new_tokens=limit, **settings)[:, width:].tolist()
            clock.end()
            tokens.append(sum(next((n for n, token in enumerate(row, 1) if token in ends), len(row)) for row in rows))
        return {"seconds": clock.seconds, "tokens": tokens, "peak": budget.peak_mib(device)}


def our_grpo(job: Job) -> Job:
    gc.set_threshold(100_000)  # as the scripts do
    import torch

    import train
    from support import command_line, log, ranks

    clock = turns.Clock(job)

    def timed_steps(rollouts: Any, run: train.Run, first: int) -> Any:
        """A turn runs from the start of a step's sampling to the end of its update."""
        steps = rollouts(run, first)
        for _ in range(first, run.plan.steps):
            clock.begin()
            yield next(steps)

    def timed(*arguments: Any) -> Any:
        result = train_step(*arguments)
        if result.grad_norm.is_cuda:
            torch.cuda.synchronize()
        clock.end()
        return result

    def customize(run: train.Run) -> None:
        run.steps = partial(timed_steps, run.steps)

    train_step = train.train_step
    train.train_step = timed  # type: ignore[assignment]
    options = job["options"] | job.get("changes", {}) | _with_a_tool(job)
    options |= {"objective": "grpo", "reward": arbitrary, "batch_size": job["batch"], "shuffle": False, "show": 0}
    options |= {"max_steps": job["steps"], "max_completion_length": job["limit"], "logging_steps": 1, "merge": False}
    options |= {"data": job["rows"], "output_dir": f"{job['folder']}/out", "cache_dir": job["folder"]}
    options["save_strategy"] = "no"
    with ranks.together():
        train.tune(command_line.options_from(options), customize)
    lines = [line for line in log.read_metrics(Path(options["output_dir"])) if "loss" in line]
    tokens = [line["completion_length"] * REPLIES * job["batch"] for line in lines]
    return {"seconds": clock.seconds, "tokens": tokens, "peak": lines[-1]["peak_memory_mib"]}


def their_grpo(job: Job) -> Job:
    """A setting is a micro-batch size, and any of: checkpointed, compiled, static (cache) and continuous (batching).

    TRL's default is "8 checkpointed".
    """
    import datasets
    import torch
    import transformers
    import trl

    from support import budget, process

    options = job["options"]
    micro, *words = job["setting"].split()
    device = torch.device(options["device"])
    of_a_tool = _with_a_tool(job)
    config = trl.GRPOConfig(
        job["folder"],
        per_device_train_batch_size=int(micro),
        gradient_accumulation_steps=REPLIES * job["batch"] // int(micro),
        gradient_checkpointing="checkpointed" in words,
        torch_compile="compiled" in words,
        cache_implementation="static" if "static" in words else None,
        use_transformers_continuous_batching="continuous" in words,
        transformers_continuous_batching_config={"max_memory_percent": 0.1} if device.type == "cpu" else None,
        max_tool_calling_iterations=of_a_tool.pop("max_tool_calling_iterations", None),
        max_completion_length=job["limit"],
        max_steps=job["steps"],
        shuffle_dataset=False,
        bf16=options["precision"] == "bf16",
        use_cpu=device.type == "cpu",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    clock = turns.Clock(job)

    class Timing(transformers.TrainerCallback):
        def on_step_begin(self, *arguments: Any, **settings: Any) -> None:
            clock.begin()

        def on_log(self, *arguments: Any, **settings: Any) -> None:  # logging has waited for the device
            clock.end()

    with process.keeping_freed_memory(device):
        model = transformers.AutoModelForCausalLM.from_pretrained(options["model"], dtype=torch.float32)
        tok = transformers.AutoTokenizer.from_pretrained(options["model"], padding_side="left")
        rows = datasets.Dataset.from_list(job["rows"])
        trainer = trl.GRPOTrainer(model, arbitrary, config, rows, processing_class=tok, callbacks=[Timing], **of_a_tool)
        trainer.train()
    lines = [line for line in trainer.state.log_history if "loss" in line]
    tokens = [line["completions/mean_length"] * REPLIES * job["batch"] for line in lines]
    return {"seconds": clock.seconds, "tokens": tokens, "peak": budget.peak_mib(device)}


ROLES = {role.__name__: role for role in (our_sampling, their_sampling, our_grpo, their_grpo)}
ROLES |= {"our_episodes": our_grpo, "their_episodes": their_grpo}


def compare(part: str, job: Job, runs: dict[str, Job], keep: Callable[[Job], None] = lambda figures: None) -> bool:
    """Print one table, and say whether every line of it ran."""
    contenders = {}
    for title, more in runs.items():
        role = f"our_{part}" if title.startswith("plaintune") else f"their_{part}"
        contenders[title] = (role, job | more)
    results = turns.run(__file__, contenders, take_turns=job["options"]["device"] == "cpu")

    def speeds(title: str) -> list[float]:
        return [tokens / seconds for tokens, seconds in zip(results[title]["tokens"], results[title]["seconds"])][1:]

    print(f"\n| {part} | seconds a round | its reply tokens | tokens/s | plaintune is | peak MiB |\n|{'---|' * 6}")
    for title in runs:
        keep({"workload": part, "run": title, "warm": 1} | results.get(title, {"failed": True}))
        if title in results:
            seconds = fmean(results[title]["seconds"][1:])
            tokens = fmean(results[title]["tokens"][1:])
            is_compared = title != "plaintune" and "plaintune" in results
            ratio = turns.ratio(speeds("plaintune"), speeds(title)) if is_compared else ""
            figures = f"{seconds:.1f} | {tokens:,.0f} | {tokens / seconds:,.0f}"
            print(f"| {title} | {figures} | {ratio} | {results[title]['peak']:,.0f} |", flush=True)
    return len(results) == len(runs)


def main() -> None:
    turns.serve(ROLES)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--parts", nargs="+", default=["sampling", "grpo"], choices=["sampling", "grpo"])
    parser.add_argument("--settings", nargs="*", default=["2"], help="TRL's")
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16"])
    parser.add_argument("--rounds", type=int, default=4, help="that are timed, after one that warms up")
    arguments = parser.parse_args()
    steps = 1 + arguments.rounds

    from transformers import AutoTokenizer

    lines = (arguments.data / "bench/gsm8k_train.jsonl").read_text().splitlines()[: 4 * steps + 8]
    questions = [f"Question: {json.loads(line)['prompt']}\nAnswer:" for line in lines]
    tok = AutoTokenizer.from_pretrained(arguments.model)
    prompts = [tok.encode(question) for question in questions[:8]]
    options = {"model": arguments.model, "device": "cpu", "precision": arguments.precision, "compile": False}

    passed = []
    if "sampling" in arguments.parts:
        runs: dict[str, Job] = {"plaintune": {}, "generate": {}}
        job = {"options": options, "prompts": prompts, "limit": 256, "steps": steps}
        passed.append(compare("sampling", job, runs))
    if "grpo" in arguments.parts:
        job = {"options": options | {"compile": True}, "rows": [{"prompt": question} for question in questions]}
        job |= {"batch": 4, "limit": 128, "steps": steps}
        peers = {f"TRL, {setting}": {"setting": setting} for setting in arguments.settings}
        passed.append(compare("grpo", job, {"plaintune": {}} | peers))
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
