"""plaintune beside TRL, in one run, on the same model, rows, batch and precision.

python bench/compare.py --data DIR [--workloads full lora ...] [--steps 7] [--settings ...]

DIR holds gsm8k_train.jsonl, gsm8k_pairs.jsonl, tool_calls.jsonl and wikitext2_valid.txt under bench/, and
templates/qwen2.5.jinja. Speed is the examples' own tokens over all steps but the first, which warms up. plaintune has
the defaults of a long run, so it compiles. The two sides take turns, a step each.

A setting of TRL's is `default`, or a micro-batch size and any of these words: grouped (by length), packed (with no
padding, and the same steps), compiled, checkpointed, looped (over experts) and halved (weights and Adam in bf16, which
is another recipe). TRL always gets plaintune's malloc settings.
"""

import argparse
import gc
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import turns
from turns import Job

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from support.command_line import parse  # noqa: E402

WORKLOADS: dict[str, dict[str, Any]] = {  # with the likeliest settings of TRL's
    "full": {"data": "bench/gsm8k_train.jsonl", "settings": "2 grouped compiled,4 grouped"},
    "lora": {"data": "bench/gsm8k_train.jsonl", "lora_rank": 8, "settings": "2 grouped compiled,2 packed"},
    "dpo": {"data": "bench/gsm8k_pairs.jsonl", "objective": "dpo", "settings": "1"},
    "tools": {
        "data": "bench/tool_calls.jsonl",
        "chat_template": "templates/qwen2.5.jinja",
        "batch_size": 4,
        "settings": "1",
    },
    "text": {"data": "bench/wikitext2_valid.txt", "batch_size": 2, "max_seq_length": 1024, "settings": "1"},
}
PEERS_AT_ONCE = 2  # that wait in memory beside plaintune
MATRICES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def flags(options: dict[str, Any]) -> list[str]:
    return [f"--{name}={value}" for name, value in options.items()]


def in_process(role: str, job: Job, script: str = __file__) -> Job:
    """One measurement, in a process of its own."""
    return turns.run(script, {role: (role, job)}, take_turns=False)[role]


def survey(job: dict[str, Any]) -> dict[str, Any]:
    """The rows of each step as plaintune encodes them. So both sides start from rows that are encoded already."""
    import data
    from support import hub

    options = parse(flags(job["options"]))
    origin = hub.locate(options, weights=True)
    _, _, dataset, _, plan = data.prepare(hub.options_for(options, origin), origin)
    steps = [dataset.take(plan.numbers(step)) for step in range(plan.steps)]
    rows = [[{"input_ids": s.ids.tolist(), "labels": [int(i) if w else -100 for i, w in zip(s.ids, s.weights)]}
             for example in step for s in example.sequences] for step in steps]  # fmt: skip
    return {"rows": rows, "tokens": [dataset.totals(step).tokens for step in steps]}


def ours(job: Job) -> Job:
    gc.set_threshold(100_000)  # as the scripts do
    import torch

    import train
    from support import ranks

    clock = turns.Clock(job)
    flops = []

    def timed_steps(planned: Any, run: train.Run, first: int) -> Any:
        for step in planned(run, first):
            flops.append(train.flops_of(run.model, step.batches))
            yield step

    def timed(*arguments: Any) -> Any:
        clock.begin()
        result = train_step(*arguments)
        if result.grad_norm.is_cuda:
            torch.cuda.synchronize()
        clock.end()
        return result

    def customize(run: train.Run) -> None:
        run.steps = partial(timed_steps, run.steps)

    train_step = train.train_step
    train.train_step = timed  # type: ignore[assignment]
    own = {"output_dir": f"{job['folder']}/out", "logging_steps": 1, "merge": False, "save_strategy": "no"}
    with ranks.together():
        train.main(flags(job["options"] | job.get("changes", {}) | own), customize)
        timed_flops = sum(ranks.gather(sum(flops[job["warm"] :])))
    lines = [json.loads(line) for line in Path(job["folder"], "out", "metrics.jsonl").read_text().splitlines()]
    steps = [line for line in lines if "loss" in line]
    used = json.loads(Path(job["folder"], "out", "run.json").read_text())["options"]  # it may have fallen back

    # Each step bears its own examples' share of the reference pass.
    reference_seconds = lines[0].get("reference_seconds", 0)
    shares = [reference_seconds * tokens / sum(job["tokens"]) for tokens in job["tokens"]]
    return {
        "seconds": [step + share for step, share in zip(clock.seconds, shares)],
        "start": clock.start - reference_seconds,
        "peak": steps[-1]["peak_memory_mib"],
        "losses": [line["loss"] for line in steps],
        "flops": timed_flops * (4 / 3 if reference_seconds else 1),
        "kernels": f"{used['precision']}, {used['attention']} attention, {'compiled' if used['compile'] else 'eager'}",
    }


def peer(job: dict[str, Any]) -> dict[str, Any]:
    """TRL, or where the job says so plain Trainer. It is handed its rows already encoded, but for DPO."""
    options = job["options"]
    words = job["setting"].split()
    if "unsloth" in words:
        import unsloth  # it must come before transformers

    import torch
    import transformers

    from support.budget import peak_mib
    from support.process import keep_freed_memory

    if options["device"] == "cpu" and "RANK" not in os.environ:  # where plaintune does so itself
        keep_freed_memory()

    batch = options["batch_size"] // job.get("ranks", 1)
    micro = batch if words == ["default"] else min(int(words[0]), batch)
    recipe = {name: options[name] for name in ("max_steps", "learning_rate")}
    recipe |= {"per_device_train_batch_size": micro, "gradient_accumulation_steps": batch // micro, "logging_steps": 1}
    recipe |= {"bf16": options["precision"] == "bf16", "use_cpu": options["device"] == "cpu", "report_to": []}
    recipe |= {"save_strategy": "no", "torch_compile": "compiled" in words, "output_dir": job["folder"]}
    recipe |= {"use_liger_kernel": "liger" in words, "ddp_find_unused_parameters": False}
    if words != ["default"] and "unsloth" not in words:
        recipe["gradient_checkpointing"] = "checkpointed" in words

    rank = options.get("lora_rank")
    tok = transformers.AutoTokenizer.from_pretrained(options["model"], pad_token="<|endoftext|>")
    if "unsloth" in words:
        fast, checkpointing = unsloth.FastLanguageModel, "unsloth" if "checkpointed" in words else False
        loading = {"max_seq_length": 4096, "dtype": torch.bfloat16, "load_in_4bit": bool(options.get("load_in_4bit"))}
        model, _ = fast.from_pretrained(options["model"], **loading)
        lora = {"r": rank, "lora_alpha": 2 * rank, "target_modules": MATRICES}
        model = fast.get_peft_model(model, use_gradient_checkpointing=checkpointing, **lora)
    else:
        dtype = torch.bfloat16 if rank and recipe["bf16"] else torch.float32  # a frozen base, as plaintune keeps it
        loading = {"dtype": torch.bfloat16 if "halved" in words else dtype}
        if "looped" in words:
            loading["experts_implementation"] = "eager"
        if options.get("load_in_4bit"):
            nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
            loading["quantization_config"] = transformers.BitsAndBytesConfig(load_in_4bit=True, **nf4)
        model = transformers.AutoModelForCausalLM.from_pretrained(options["model"], **loading)
        if rank:
            import peft

            targets = options.get("target_modules", "all-linear")
            targets = targets.split(",") if "," in targets else targets
            config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets, task_type="CAUSAL_LM")
            model = peft.get_peft_model(model, config)
    by_length = (lambda row: len(row["input_ids"])) if "grouped" in words else (lambda row: 0)
    rows: Any = [row for step in job["rows"] for row in sorted(step, key=by_length)]
    if job.get("plain_trainer"):
        collator: Any = transformers.DataCollatorForSeq2Seq(tok)
        if "packed" in words:
            collator = transformers.DataCollatorWithFlattening()
        model.config.use_cache = False  # with a cache, transformers does not keep packed rows apart
        trainer = transformers.Trainer(model, transformers.TrainingArguments(**recipe), collator, rows)
    else:
        import datasets
        import trl

        if options.get("objective") == "dpo":
            pairs = Path(options["data"]).read_text().splitlines()[: batch * options["max_steps"]]
            rows, config = datasets.Dataset.from_list(list(map(json.loads, pairs))), trl.DPOConfig(**recipe)
            trainer = trl.DPOTrainer(model, args=config, train_dataset=rows, processing_class=tok)
        else:
            rows, config = (
                datasets.Dataset.from_list(rows),
                trl.SFTConfig(max_length=None, padding_free="packed" in words, **recipe),
            )
            trainer = trl.SFTTrainer(model, config, train_dataset=rows, processing_class=tok)

    clock = turns.Clock(job)

    class Timing(transformers.TrainerCallback):
        def on_step_begin(self, *arguments: Any, **settings: Any) -> None:
            clock.begin()

        def on_log(self, *arguments: Any, **settings: Any) -> None:  # logging has waited for the device
            clock.end()

    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(rows)
    trainer.add_callback(Timing)
    trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    return {"seconds": clock.seconds, "start": clock.start, "peak": peak_mib(model.device), "losses": losses}


def compare(
    name: str,
    job: Job,
    settings: list[str],
    rate: float = 0,
    variants: dict[str, Job] | None = None,
    keep: Callable[[Job], None] = lambda figures: None,
) -> bool:
    """Print one table, and say whether every line of it ran. `keep` gets each line's figures as they come.

    `variants` are more runs of plaintune, with some options changed. `rate` is the devices' most FLOPs, if it is known.
    """
    peer_name = "Trainer" if job.get("plain_trainer") else "TRL"
    others = {f"{peer_name}, {setting}": ("peer", {"setting": setting}) for setting in settings}
    others |= {f"plaintune, {title}": ("ours", {"changes": changes}) for title, changes in (variants or {}).items()}

    # A GPU is not shared, and has no room for contenders that wait.
    on_a_cpu = job["options"]["device"] == "cpu" and job.get("ranks", 1) == 1
    size = job.get("peers_at_once", PEERS_AT_ONCE) if on_a_cpu else 1
    titles = list(others)
    groups = [titles[start : start + size] for start in range(0, len(titles), size)]

    print(f"\n| {name} | tokens/s | plaintune is | peak MiB | s to first step | first, last loss |\n|{'---|' * 6}")
    passed = True
    mine = None
    with tempfile.TemporaryDirectory() as cache:
        job["options"]["cache_dir"] = cache
        job |= in_process("survey", job)
        for group in groups or [[]]:
            runs = {"plaintune": ("ours", job)} if on_a_cpu or not mine else {}
            runs |= {title: (others[title][0], job | others[title][1]) for title in group}
            results = turns.run(__file__, runs, take_turns=on_a_cpu)
            mine = results.get("plaintune", mine)
            passed = passed and len(results) == len(runs)
            for title in runs:
                about = {"workload": name, "run": title, "tokens": job["tokens"], "warm": job["warm"], "rate": rate}
                keep(about | results.get(title, {"failed": True}))
                cells = _cells(results[title], mine, job, rate) if title in results else ["failed; see above"]
                print("|", " | ".join([title, *cells]), "|", flush=True)
    return passed


def _cells(result: Job, mine: Job | None, job: Job, rate: float) -> list[str]:
    timed = slice(job["warm"], None)

    def speeds(one: Job) -> list[float]:
        return [tokens / seconds for tokens, seconds in zip(job["tokens"][timed], one["seconds"][timed])]

    seconds = sum(result["seconds"][timed])
    speed = f"{sum(job['tokens'][timed]) / seconds:,.0f}"
    losses = f"{result['losses'][0]:.4f}, {result['losses'][-1]:.4f}"
    beside = result.get("kernels", "")
    if mine and result is not mine:
        beside = turns.ratio(speeds(mine), speeds(result))
        tolerance = 2e-3 if job["options"]["precision"] == "fp32" else 0.03  # LoRA's first adapters differ
        if any(abs(a - b) >= tolerance for a, b in zip(result["losses"], mine["losses"])):
            losses += " DIFFERS"
    if mine and rate:
        speed += f" ({mine['flops'] / seconds / rate:.0%} MFU)"  # only the FLOPs that are needed count
    return [speed, beside, f"{result['peak']:,.0f}", f"{result['start']:.1f}", losses]


def main() -> None:
    turns.serve({"survey": survey, "ours": ours, "peer": peer})
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--settings", nargs="*", help="TRL's; by default the likeliest")
    parser.add_argument("--quick", action="store_true", help=argparse.SUPPRESS)  # that is the default
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True, help="plaintune's")
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16"])
    arguments = parser.parse_args()
    if arguments.steps < 2:
        parser.error("--steps must be 2 or more: one to warm up, and one to time")
    ran = []
    for name in arguments.workloads:
        options = {"model": arguments.model, "batch_size": 8, "max_steps": arguments.steps, "learning_rate": 2e-5}
        options |= {"shuffle": False, "device": "cpu", "precision": arguments.precision, "show": 0} | WORKLOADS[name]
        options |= {key: str(arguments.data / options[key]) for key in ("data", "chat_template") if key in options}
        options["compile"] = arguments.compile
        settings = options.pop("settings").split(",")
        settings = settings if arguments.settings is None else arguments.settings
        settings = dict.fromkeys(re.sub(" (grouped|packed)", "", one) if name == "dpo" else one for one in settings)
        ran.append(compare(name, {"options": options, "warm": 1}, list(settings)))
    sys.exit(0 if all(ran) else 1)


if __name__ == "__main__":
    main()
