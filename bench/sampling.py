"""The sampler beside transformers' `generate`, and a GRPO step beside TRL's GRPOTrainer without vLLM, in one run.

python bench/sampling.py --data DIR [--parts sampling grpo] [--precision bf16]

DIR holds bench/gsm8k_train.jsonl, whose questions are the prompts. Both sides sample at temperature 1 with no cut, so
replies end where the model ends them. Speed counts the replies' own tokens. The peer gets plaintune's malloc settings.
Under GRPO plaintune has the defaults of a long run, so it compiles, and the first step is not timed.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

from compare import flags, in_process

from support.command_line import before_torch, parse

Job = dict[str, Any]
REPLIES = 8  # to each prompt


def arbitrary(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that gives nearly every reply an advantage, so that plaintune can skip next to nothing."""
    return [float(sum(ids) % 5) for ids in completion_ids]


def our_sampling(job: Job) -> Job:
    before_torch("")
    import model_utils
    import sampler
    import sampling_copy
    from support import budget, choosing, hardware, hub, model_files, process, tokenizer

    device, options = hardware.settle(parse(flags(job["options"] | job.get("changes", {}))))
    origin = hub.locate(options, weights=True)
    tok = tokenizer.load(origin.tokenizer, origin.config, options)
    rule = choosing.Rule(tuple(model_files.stop_ids(origin, tok)), tok.size, temperature=1.0)
    with process.keeping_freed_memory(device):
        model = model_utils.load_frozen(origin, tok, options, device)
        if not options.compile:
            sampling_copy.pack(model, device)
        for limit in (4, job["limit"]):  # the first round warms up
            prompts = [prompt for prompt in job["prompts"] for _ in range(REPLIES)]
            requests = [sampler.Request(ids, choosing.noise_key(number), limit) for number, ids in enumerate(prompts)]
            began = time.perf_counter()
            replies = sampler.finished(sampler.sample(model, requests, rule, bool(options.compile)))
        seconds = time.perf_counter() - began
        return {"seconds": seconds, "lengths": [len(reply.ids) for reply in replies], "peak": budget.peak_mib(device)}


def their_sampling(job: Job) -> Job:
    import torch
    import transformers

    from support import budget, process, weights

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
        for limit in (4, job["limit"]):
            began = time.perf_counter()
            rows = model.generate(ids, max_new_tokens=limit, **settings)[:, width:].tolist()
        seconds = time.perf_counter() - began
        ends = set(stops)
        lengths = [next((count for count, token in enumerate(row, 1) if token in ends), len(row)) for row in rows]
        return {"seconds": seconds, "lengths": lengths, "peak": budget.peak_mib(device)}


def our_grpo(job: Job) -> Job:
    before_torch("")
    import train

    options = job["options"] | job.get("changes", {})
    options |= {"objective": "grpo", "reward": arbitrary, "batch_size": job["batch"], "shuffle": False, "show": 0}
    options |= {"max_steps": job["steps"], "max_completion_length": job["limit"], "logging_steps": 1, "merge": False}
    result = train.fit(**options, data=job["rows"], output_dir=f"{job['folder']}/out", cache_dir=job["folder"])
    lines = [line for line in result.metrics if "loss" in line]
    timed = lines[job["warm"] :]
    seconds = lines[-1]["elapsed"] - lines[job["warm"] - 1]["elapsed"]
    return {
        "seconds": seconds / len(timed),
        "sampling": fmean(line["sampling_seconds"] for line in timed),
        "lengths": [fmean(line["completion_length"] for line in timed)] * REPLIES * job["batch"],
        "peak": lines[-1]["peak_memory_mib"],
    }


def their_grpo(job: Job) -> Job:
    """A setting is a micro-batch size, and perhaps the word checkpointed. TRL's default is "8 checkpointed"."""
    import datasets
    import torch
    import transformers
    import trl

    from support import budget, process

    options = job["options"]
    micro, *words = job["setting"].split()
    device = torch.device(options["device"])
    config = trl.GRPOConfig(
        job["folder"],
        per_device_train_batch_size=int(micro),
        gradient_accumulation_steps=REPLIES * job["batch"] // int(micro),
        gradient_checkpointing="checkpointed" in words,
        max_completion_length=job["limit"],
        max_steps=job["steps"],
        shuffle_dataset=False,
        bf16=options["precision"] == "bf16",
        use_cpu=device.type == "cpu",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    marks = []

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *arguments: Any, **settings: Any) -> None:
            marks.append(time.perf_counter())

        on_log = on_train_begin  # logging has waited for the device

    with process.keeping_freed_memory(device):
        model = transformers.AutoModelForCausalLM.from_pretrained(options["model"], dtype=torch.float32)
        tok = transformers.AutoTokenizer.from_pretrained(options["model"], padding_side="left")
        rows = datasets.Dataset.from_list(job["rows"])
        trainer = trl.GRPOTrainer(model, arbitrary, config, rows, processing_class=tok, callbacks=[Clock])
        trainer.train()
    timed = [line for line in trainer.state.log_history if "loss" in line][job["warm"] :]
    return {
        "seconds": (marks[job["steps"]] - marks[job["warm"]]) / len(timed),
        "lengths": [fmean(line["completions/mean_length"] for line in timed)] * REPLIES * job["batch"],
        "peak": budget.peak_mib(device),
    }


ROLES = {role.__name__: role for role in (our_sampling, their_sampling, our_grpo, their_grpo)}


def compare(part: str, job: Job, runs: dict[str, Job], keep: Callable[[Job], None] = lambda figures: None) -> bool:
    """Print one table, and say whether every line of it ran. The mean of plaintune's own runs counts."""
    results = {}
    for title, more in runs.items():
        role = f"our_{part}" if title.startswith("plaintune") else f"their_{part}"
        try:
            result = results[title] = in_process(role, job | more, __file__)
            result["tokens_per_second"] = sum(result["lengths"]) / result["seconds"]
        except subprocess.CalledProcessError:
            print(f"{part}: {title} failed, and the rest goes on", file=sys.stderr)
        keep({"workload": part, "run": title} | results.get(title, {"failed": True}))

    ours = [results[title]["tokens_per_second"] for title in ("plaintune", "plaintune, again") if title in results]
    print(f"\n| {part} | seconds | mean reply | reply tokens/s | plaintune is | peak MiB |\n|{'---|' * 6}")
    for title, result in results.items():
        rate = result["tokens_per_second"]
        seconds = f"{result['seconds']:.1f}" + (f" ({result['sampling']:.1f} sampling)" if "sampling" in result else "")
        ratio = f"{fmean(ours) / rate:.2f}x" if ours and not title.startswith("plaintune") else ""
        print(
            f"| {title} | {seconds} | {fmean(result['lengths']):.0f} | {rate:,.1f} | {ratio} | {result['peak']:,.0f} |"
        )
    return len(results) == len(runs)


def main() -> None:
    if sys.argv[1:2] == ["--role"]:
        path = Path(sys.argv[3])
        path.write_text(json.dumps(ROLES[sys.argv[2]](json.loads(path.read_text()))))
        return
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--parts", nargs="+", default=["sampling", "grpo"], choices=["sampling", "grpo"])
    parser.add_argument("--settings", nargs="*", default=["8 checkpointed", "2"], help="TRL's")
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16"])
    arguments = parser.parse_args()

    from transformers import AutoTokenizer

    lines = (arguments.data / "bench/gsm8k_train.jsonl").read_text().splitlines()[:16]
    chats = [[{"role": "user", "content": json.loads(line)["prompt"]}] for line in lines]
    tok = AutoTokenizer.from_pretrained(arguments.model)
    prompts = [tok.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats[:8]]
    options = {"model": arguments.model, "device": "cpu", "precision": arguments.precision, "compile": False}

    passed = []
    if "sampling" in arguments.parts:
        runs: dict[str, Job] = {"plaintune": {}, "generate": {}, "plaintune, again": {}}
        passed.append(compare("sampling", {"options": options, "prompts": prompts, "limit": 256}, runs))
    if "grpo" in arguments.parts:
        job = {"options": options | {"compile": True}, "rows": [{"prompt": chat} for chat in chats]}
        job |= {"batch": 4, "limit": 128, "steps": 3, "warm": 1}
        peers = {f"TRL, {setting}": {"setting": setting} for setting in arguments.settings}
        small = {"plaintune, --micro_batch_tokens 384": {"changes": {"micro_batch_tokens": 384}}}
        passed.append(compare("grpo", job, {"plaintune": {}} | small | peers | {"plaintune, again": {}}))
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
