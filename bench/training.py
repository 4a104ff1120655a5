"""The contenders at training: plaintune, and TRL or plain Trainer. compare.py and gpu.py run them.

A peer's setting is a micro-batch size and any of these words: grouped (by length), packed (with no padding, and the
same steps), compiled, checkpointed, precomputed (DPO's reference pass), looped (over experts), halved (weights and Adam
in bf16, which is another recipe) and frugal (malloc's own settings). Without the last it gets plaintune's, which keep
freed memory and are faster.

With fp32 weights, transformers multiplies experts in fp32 even under autocast, so in bf16 that ratio depends on how
much faster the hardware is in bf16. Its fast delta net, `fla`, needs a GPU.
"""

import gc
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import turns
from turns import Job

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from support.command_line import parse  # noqa: E402

MATRICES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def flags(options: dict[str, Any]) -> list[str]:
    return [f"--{name}={value}" for name, value in options.items()]


def in_process(role: str, job: Job) -> Job:
    """One measurement, in a process of its own."""
    return turns.run(__file__, {role: (role, job)}, take_turns=False)[role]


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
    from extras.methods import reference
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

    def warm_first(scores: Any, run: train.Run) -> None:
        reference._score(run, run.dataset, [run.plan.numbers(0)[:2]])  # so that compiling is not timed
        fill_in(scores, run)

    fill_in = reference._fill_in
    reference._fill_in = warm_first
    train_step = train.train_step
    train.train_step = timed  # type: ignore[assignment]
    own = {"output_dir": f"{job['folder']}/out", "logging_steps": 1, "merge": False, "save_strategy": "no"}
    with ranks.together():
        train.main(flags(job["options"] | job.get("changes", {}) | own), customize)
        timed_flops = sum(ranks.gather(sum(flops[job["warm"] :])))
    lines = [json.loads(line) for line in Path(job["folder"], "out", "metrics.jsonl").read_text().splitlines()]
    steps = [line for line in lines if "loss" in line]
    used = json.loads(Path(job["folder"], "out", "run.json").read_text())["options"]  # it may have fallen back
    reference_seconds = lines[0].get("reference_seconds", 0)
    return _timings(job, clock, reference_seconds) | {
        "shares": clock.shares,
        "peak": steps[-1]["peak_memory_mib"],
        "losses": [line["loss"] for line in steps],
        "flops": timed_flops * (4 / 3 if reference_seconds else 1),
        "kernels": f"{used['precision']}, {used['attention']} attention, {'compiled' if used['compile'] else 'eager'}",
    }


def _timings(job: Job, clock: turns.Clock, reference_seconds: float) -> Job:
    """Each step bears its own examples' share of a reference pass."""
    tokens = job["tokens"][: len(clock.seconds)]
    seconds = [step + reference_seconds * own / sum(tokens) for step, own in zip(clock.seconds, tokens)]
    return {"tokens": tokens, "seconds": seconds, "start": clock.start - reference_seconds}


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

    if options["device"] == "cpu" and "RANK" not in os.environ and "frugal" not in words:
        keep_freed_memory()

    batch = options["batch_size"] // job.get("ranks", 1)
    micro = min(int(words[0]), batch)
    recipe = {name: options[name] for name in ("max_steps", "learning_rate")}
    recipe |= {"per_device_train_batch_size": micro, "gradient_accumulation_steps": batch // micro, "logging_steps": 1}
    recipe |= {"bf16": options["precision"] == "bf16", "use_cpu": options["device"] == "cpu", "report_to": []}
    recipe |= {"save_strategy": "no", "torch_compile": "compiled" in words, "output_dir": job["folder"]}
    recipe |= {"use_liger_kernel": "liger" in words, "ddp_find_unused_parameters": False}
    if "unsloth" not in words:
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
    reference_seconds = 0.0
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

            class TimedDPO(trl.DPOTrainer):
                def _precompute_ref_logps(self, dataset: Any, *arguments: Any) -> Any:
                    nonlocal reference_seconds
                    super()._precompute_ref_logps(dataset.select(range(2)), *arguments)  # to warm up, as ours does
                    began = time.perf_counter()
                    scored = super()._precompute_ref_logps(dataset, *arguments)
                    reference_seconds = time.perf_counter() - began
                    return scored

            lines = Path(options["data"]).read_text().splitlines()
            steps = [lines[batch * step : batch * (step + 1)] for step in range(options["max_steps"])]
            pairs = [line for step in steps for line in (sorted(step, key=len) if "grouped" in words else step)]
            rows = datasets.Dataset.from_list(list(map(json.loads, pairs)))
            config = trl.DPOConfig(precompute_ref_log_probs="precomputed" in words, **recipe)
            trainer = TimedDPO(model, args=config, train_dataset=rows, processing_class=tok)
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
    return _timings(job, clock, reference_seconds) | {"peak": peak_mib(model.device), "losses": losses}


def compare(
    name: str,
    job: Job,
    settings: list[str],
    rate: float,
    variants: dict[str, Job],
    keep: Callable[[Job], None],
) -> bool:
    """Print one table for a GPU, and say whether every line of it ran. `keep` gets each line's figures as they come.

    `variants` are more runs of plaintune, with some options changed. `rate` is the devices' most FLOPs, if it is known.
    """
    runs: dict[str, tuple[str, Job]] = {"plaintune": ("ours", {})}
    runs |= {f"Trainer, {setting}": ("peer", {"setting": setting}) for setting in settings}
    runs |= {f"plaintune, {title}": ("ours", {"changes": changes}) for title, changes in variants.items()}

    print(f"\n| {name} | tokens/s | plaintune is | peak MiB | s to first step | first, last loss |\n|{'---|' * 6}")
    results: dict[str, Job] = {}
    with tempfile.TemporaryDirectory() as cache:
        job["options"]["cache_dir"] = cache
        job |= in_process("survey", job)
        for title, (role, more) in runs.items():  # a GPU is not shared, and has no room for contenders that wait
            results |= turns.run(__file__, {title: (role, job | more)}, take_turns=False)
            about = {"workload": name, "run": title, "warm": job["warm"], "rate": rate}
            keep(about | results.get(title, {"failed": True}))
            cells = ["failed; see above"]
            if title in results:
                cells = _cells(results[title], results.get("plaintune"), job, rate)
            print("|", " | ".join([title, *cells]), "|", flush=True)
    return len(results) == len(runs)


def _cells(result: Job, mine: Job | None, job: Job, rate: float) -> list[str]:
    timed = slice(job["warm"], None)
    seconds = sum(result["seconds"][timed])
    speed = f"{sum(job['tokens'][timed]) / seconds:,.0f}"
    losses = f"{result['losses'][0]:.4f}, {result['losses'][-1]:.4f}"
    beside = result.get("kernels", "")
    if mine and result is not mine:
        beside = turns.spread(turns.ratios(mine, result, job["warm"]))
        tolerance = 2e-3 if job["options"]["precision"] == "fp32" else 0.03  # LoRA's first adapters differ
        if any(abs(a - b) >= tolerance for a, b in zip(result["losses"], mine["losses"])):
            losses += " DIFFERS"
    if mine and rate:
        speed += f" ({mine['flops'] / seconds / rate:.0%} MFU)"  # only the FLOPs that are needed count
    return [speed, beside, f"{result['peak']:,.0f}", f"{result['start']:.1f}", losses]


if __name__ == "__main__":
    turns.serve({"survey": survey, "ours": ours, "peer": peer})
