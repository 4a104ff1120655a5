"""The contenders at sampling and at GRPO, which compare.py and gpu.py run: plaintune, transformers, and TRL.

All sample at temperature 1 with no cut, so replies end where the model ends them. Speed counts the replies' own tokens.
A peer's setting has any of these words: static (cache), continuous (batching), compiled, and those of training.py that
apply. Under GRPO it starts with a micro-batch size, and TRL compiles only its training passes.
"""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import turns
from training import flags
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
        return {"seconds": clock.seconds, "tokens": tokens, "peak": budget.peak_mib(device), "shares": clock.shares}


def _limits(job: Job) -> list[int]:
    """Return the most tokens of a reply in each round. A few are enough to warm up."""
    return [4] * job["warm"] + [job["limit"]] * (job["steps"] - job["warm"])


def _memory_as_set(job: Job, device: Any) -> AbstractContextManager[None]:
    from support import process

    return nullcontext() if "frugal" in job["setting"] else process.keeping_freed_memory(device)


def their_sampling(job: Job) -> Job:
    import torch
    import transformers

    from support import budget
    from support.models import weights

    options = job["options"]
    words = job["setting"].split()
    device = torch.device(options["device"])
    prompts = [prompt for prompt in job["prompts"] for _ in range(REPLIES)]
    width = max(map(len, prompts))

    def in_one_batch(limit: int) -> list[list[int]]:
        """A static cache has one length in all rounds, so that nothing is compiled again."""
        ids = torch.tensor([[stops[0]] * (width - len(one)) + one for one in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(one)) + [1] * len(one) for one in prompts], device=device)
        enough = transformers.StoppingCriteriaList([lambda ids, scores: ids.shape[1] >= width + limit])
        rows = model.generate(ids, config, attention_mask=mask, stopping_criteria=enough)
        return rows[:, width:].tolist()

    def continuously(limit: int) -> list[list[int]]:
        config.max_new_tokens = limit
        batching = transformers.ContinuousBatchingConfig(**_paging(device, len(prompts), width + job["limit"]))
        replies = model.generate_batch(prompts, config, batching).values()
        assert len(replies) == len(prompts) and not any(reply.error for reply in replies)  # it only logs a failure
        return [reply.generated_tokens for reply in replies]

    with _memory_as_set(job, device):
        dtype = weights.DTYPES[options["precision"]]
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(options["model"], dtype=dtype)
        model.to(device)
        given = model.generation_config.eos_token_id
        stops = given if isinstance(given, list) else [given]
        config = transformers.GenerationConfig(do_sample=True, temperature=1.0, top_k=0, top_p=1.0)
        config.update(max_new_tokens=job["limit"], pad_token_id=stops[0], eos_token_id=stops)
        config.disable_compile = "compiled" not in words
        if "static" in words:
            config.cache_implementation = "static"
        if "compiled" in words:
            config.compile_config = transformers.CompileConfig()
            config.compile_config._compile_all_devices = True  # else a CPU is left out

        torch.manual_seed(0)
        clock = turns.Clock(job)
        tokens = []
        ends = set(stops)
        for limit in _limits(job):
            clock.begin()
            rows = continuously(limit) if "continuous" in words else in_one_batch(limit)
            clock.end()
            tokens.append(sum(next((n for n, token in enumerate(row, 1) if token in ends), len(row)) for row in rows))
        return {"seconds": clock.seconds, "tokens": tokens, "peak": budget.peak_mib(device)}


def _paging(device: Any, replies: int, length: int) -> dict[str, int]:
    """Give continuous batching just the KV cache that it needs. On a CPU it would take most of the memory."""
    if device.type != "cpu":
        return {}
    return {"page_size": 32, "num_blocks": replies * (length // 32 + 2), "max_batch_tokens": 256}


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
    return {"seconds": clock.seconds, "tokens": tokens, "peak": lines[-1]["peak_memory_mib"], "shares": clock.shares}


def their_grpo(job: Job) -> Job:
    """TRL's default is "8 checkpointed". In bf16, continuous batching halves its weights too."""
    import datasets
    import torch
    import transformers
    import trl

    from support import budget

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
        transformers_continuous_batching_config=_paging(device, REPLIES * job["batch"], job.get("longest", 0)),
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

    with _memory_as_set(job, device):
        dtype = torch.bfloat16 if "halved" in words else torch.float32
        model = transformers.AutoModelForCausalLM.from_pretrained(options["model"], dtype=dtype)
        tok = transformers.AutoTokenizer.from_pretrained(options["model"], padding_side="left")
        rows = datasets.Dataset.from_list(job["rows"])
        trainer = trl.GRPOTrainer(model, arbitrary, config, rows, processing_class=tok, callbacks=[Timing], **of_a_tool)
        trainer.train()
    lines = [line for line in trainer.state.log_history if "loss" in line]
    tokens = [line["completions/mean_length"] * REPLIES * job["batch"] for line in lines]
    return {"seconds": clock.seconds, "tokens": tokens, "peak": budget.peak_mib(device)}


ROLES = {role.__name__: role for role in (our_sampling, their_sampling, our_grpo, their_grpo)}


def compare(part: str, job: Job, runs: dict[str, Job], keep: Callable[[Job], None]) -> bool:
    """Print one table for a GPU, and say whether every line of it ran."""
    job = job | {"warm": 1}
    kind = "sampling" if part == "sampling" else "grpo"
    results: dict[str, Job] = {}
    print(f"\n| {part} | seconds a round | its reply tokens | tokens/s | plaintune is | peak MiB |\n|{'---|' * 6}")
    for title, more in runs.items():
        role = f"our_{kind}" if title.startswith("plaintune") else f"their_{kind}"
        results |= turns.run(__file__, {title: (role, job | more)}, take_turns=False)
        keep({"workload": part, "run": title, "warm": 1} | results.get(title, {"failed": True}))
        if title in results:
            seconds = fmean(results[title]["seconds"][1:])
            tokens = fmean(results[title]["tokens"][1:])
            is_compared = title != "plaintune" and "plaintune" in results
            ratio = turns.spread(turns.ratios(results["plaintune"], results[title], 1)) if is_compared else ""
            figures = f"{seconds:.1f} | {tokens:,.0f} | {tokens / seconds:,.0f}"
            print(f"| {title} | {figures} | {ratio} | {results[title]['peak']:,.0f} |", flush=True)
    return len(results) == len(runs)


if __name__ == "__main__":
    turns.serve(ROLES)
