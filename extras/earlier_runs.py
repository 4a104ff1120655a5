"""Set aside an earlier run's checkpoints, compare what steered it, or repeat it."""

from pathlib import Path

from run import Run
from support import UserError, files, log, ranks
from support.command_line import hide_urls
from support.options import Options
from support.rows.corpus import Source
from support.runs import checkpoint, manifest
from support.runs.output_folder import Record

SAMPLING_RULE = ("temperature", "top_k", "top_p", "repetition_penalty")
_NAME_THE_DATA = {"data", "dataset_name"}
_OF_THE_ROWS = " rows"  # it ends the name of each input that the data gives a reward
_NAME_THE_CODE = {  # by the words in an input's name
    "the reward": "reward",
    "the episode ": "episode",
    "the tool ": "tools",
    "the environment ": "environment_factory",
    "the chat template": "chat_template",
}
_NAME_THE_MODEL = {"model", "revision", "from_scratch"}


# Going back to an earlier checkpoint


def set_aside(path: Path, prefix: str, reason: str) -> None:
    """Rename a checkpoint, so that no resume takes it. Every rank must call it."""
    folder = path.parent
    name = f"{prefix}-{path.name}"

    def rename() -> None:
        # What the user has put in it goes along, and stays theirs.
        ours = manifest.listed(folder) & manifest.files_at(folder, path.name)
        manifest.set_aside(folder, name)
        manifest.add(folder, [f"{prefix}-{one}" for one in ours])
        files.rename(path, folder / name)
        manifest.store(folder, manifest.listed(folder) - ours)

    log.warn(f"{path} {reason}. It is kept as {name}.")
    ranks.on_first(rename)


# Runs that learn from their own replies, or that go by their evaluations


def steering_differences(old: Record, new: Record, options: Options) -> list[str]:
    """Name the differences in sampling, rewards and evaluation, which other runs are free to change."""
    was = old["options"]
    now = new["options"]
    compares_evaluations = was["load_best_model_at_end"] or was["early_stopping_patience"]
    fixed = set()
    if compares_evaluations:
        fixed |= {"eval_strategy", "eval_steps"}
    if old.get("on_policy") or (compares_evaluations and "loss" not in was["metric_for_best_model"]):
        fixed |= options.listed_under("Rewards")
    if not compares_evaluations:
        fixed.discard("num_generations_eval")
    if old.get("on_policy") or ("num_generations_eval" in fixed and was["num_generations_eval"]):
        fixed |= set(SAMPLING_RULE)
    if old.get("on_policy"):
        fixed.add("max_seq_length")
    if was["num_iterations"] > 1:
        fixed |= {"epsilon", "epsilon_high"}
    if was["tools"] or was["environment_factory"]:
        fixed.add("max_tool_calling_iterations")
    found = [f"--{name} was {was[name]} and is now {now[name]}" for name in sorted(fixed) if was[name] != now[name]]

    if compares_evaluations and old.get("held_out_fingerprints") != new["held_out_fingerprints"]:
        found.append("the evaluation data differs, so its scores cannot be compared with the best so far")
    if compares_evaluations and (old["finished"] or not options.allow_reward_change):
        inputs: dict[str, str] = new["evaluation_inputs"]
        way_on = " (--allow_reward_change resumes)" if not old["finished"] else ""
        for name in checkpoint.differing_keys(old.get("evaluation_inputs", inputs), inputs):
            found.append(f"{name} changed, and evaluations pick the export{way_on}")
    return found


# --config run.json


def check_repeat(run: Run) -> None:
    """Refuse to repeat a run on inputs that have changed since, unless the command itself names them."""
    options = run.options
    stored = manifest.read_record(Path(options.config).expanduser())
    old = stored.get("run", stored)
    if "data_fingerprint" not in old:
        return

    new = run.record
    was = hide_urls(old["options"])
    changed = {name for name, value in new["options"].items() if was.get(name, value) != value}
    named = changed | set(getattr(options.config, "overridden", ()))
    # Other tokens are then to be expected, and only the files' checksums can tell whether the data has changed.
    reads_differently = bool(changed & _shaping_the_data(run) or named & {*_NAME_THE_DATA, "eval_data"})

    def changed_inputs(table: str) -> list[str]:
        return checkpoint.differing_keys(old.get(table, new[table]), new[table])

    def changes_in(sources: list[Source], key: str, table: str) -> list[str]:
        has_same_tokens = old.get(key, new[key]) == new[key]
        if has_same_tokens and not any(name.endswith(_OF_THE_ROWS) for name in changed_inputs(table)):
            return []
        names = list(dict.fromkeys(source.name for source in sources))
        checksums = new["data_files"] | old.get("data_files", {})
        edited = [name for name in names if checksums[name] != new["data_files"][name]]
        return edited or ([] if reads_differently or has_same_tokens else names)

    found = {}  # each change, and the flag that accepts it
    data_flag = "--data" if options.data else "--dataset_name"
    if not named & _NAME_THE_DATA and (names := changes_in(run.dataset.sources, "data_fingerprint", "training_inputs")):
        found[f"the training data differs ({', '.join(names)})"] = data_flag
    held_out = [source for dataset in run.held_out for source in dataset.sources]
    is_named = "eval_data" in named if options.eval_data else named & _NAME_THE_DATA
    if not is_named and (names := changes_in(held_out, "held_out_fingerprints", "evaluation_inputs")):
        found[f"the evaluation data differs ({', '.join(names)})"] = "--eval_data" if options.eval_data else data_flag

    if not named & _NAME_THE_MODEL:
        of_the_model = ["model_config", "weights_checksum"]
        if old.get("vocab_size") == new["vocab_size"]:  # the fingerprint covers that size, which options may change
            of_the_model.append("model_fingerprint")
        on_the_old_model = new | {key: old[key] for key in of_the_model if key in old}
        found |= dict.fromkeys(checkpoint.differences(on_the_old_model, new, options), "--model")
    for table in ("training_inputs", "evaluation_inputs"):
        for key in changed_inputs(table):
            if key not in old[table] or key not in new[table] or key.endswith(_OF_THE_ROWS):
                continue
            option = next((name for title, name in _NAME_THE_CODE.items() if title in key), "")
            if option and not options.allow_reward_change and option not in named:
                found[f"{key} changed"] = f"--{option}"
            elif not option and named <= Options.table().keys():  # it is a script's, such as a teacher
                found[f"{key} changed"] = "the script's option for it"

    if old.get("parent", {}).get("changes") and not run.parent:
        problem = f"The run in {options.config} is a branch, and this would start from the first step"
        raise UserError(f"{problem}. To repeat it, add --resume_from_checkpoint {old['parent']['checkpoint']}")
    if found:
        advice = f"Restore that, or give {' and '.join(dict.fromkeys(found.values()))} to run on what is there now."
        raise UserError(f"This would not repeat the run in {options.config}: {'; '.join(found)}. {advice}")


def _shaping_the_data(run: Run) -> set[str]:
    """Return the options that may change the tokens which the same files give."""
    options = run.options
    names = options.listed_under("Model") | options.listed_under("Data") | options.tagged("encoding")
    names |= {"objective", "reward", "episode", "environment_factory"}
    draws_rows = options.val_size or any(source.repeat % 1 for source in run.dataset.sources)
    if draws_rows:
        names |= {"seed", "data_seed"}
    return names - {"cache_dir", "dataset_num_proc"}
