"""Other trainers' options, in one table: Trainer's, TRL's, run_clm.py's, and the common ones of two recipe formats.

Each is one of these. An option that would change the result is never idle.

    Renamed, Means   it has a meaning here
    Idle             it changes nothing here, and is accepted with a note
    Refused          it would change the result, except at the values that match what plaintune does

Only a name or a value that is not plaintune's own gets here, so a new option of ours needs no change in the table.
"""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from support import UserError
from support.command_line import BOOLEANS, LEADING, Reader, Settings, assign, convert, items_of
from support.options import Options

_WORDS = tuple[str, ...]
_UNSET = ("", "none", "null", "{}")


class Meaning(NamedTuple):
    """What one option, at one value, comes to here. With nothing in it, the option is idle."""

    settings: Settings = {}  # it is a mistake if another option gives one of these another value
    defaults: Settings = {}  # another option may override these
    note: str = ""


class Renamed(NamedTuple):
    ours: str


class Means(NamedTuple):
    kind: Any  # of its value; None takes it as it is written
    meaning: Callable[[Any, Settings], Meaning]  # from its value, and what a --config has set
    text: str  # for the manual


class Idle(NamedTuple):
    why: str


class Refused(NamedTuple):
    instead: str
    unless: str = ""  # the values at which it is idle


Rule = Renamed | Means | Idle | Refused


# The meanings that take more than a line


def _one_of(ours: str, **values: Any) -> Callable[[str, Settings], Meaning]:
    """Return the meaning of an option whose words each stand for a value of one of ours."""

    def meaning(word: str, under: Settings) -> Meaning:
        if word not in values:
            raise UserError(f"it can stand for --{ours} as one of {', '.join(values)}, and not '{word}'.")
        return Meaning({ours: values[word]})

    return meaning


def _use_cpu(on: bool, under: Settings) -> Meaning:
    if on:
        return Meaning({"device": "cpu"})
    return Meaning(defaults={"device": "auto"}) if under.get("device") == "cpu" else Meaning()


def _completion_only_loss(on: bool, under: Settings) -> Meaning:
    return Meaning({"train_on_inputs": not on})


def _disable_dropout(on: bool, under: Settings) -> Meaning:
    if not on:
        raise UserError("it can only be true here: the config's dropout is never applied, and --dropout sets a rate.")
    return Meaning({"dropout": 0.0, "lora_dropout": 0.0})


def _use_flash_attn(on: bool, under: Settings) -> Meaning:
    if not on:
        return Meaning(defaults={"attention": "portable"})
    return Meaning(defaults={"attention": "auto"}) if under.get("attention") == "portable" else Meaning()


def _dtype(name: str, under: Settings) -> Meaning:
    switches = {"bfloat16": "bf16", "float16": "fp16"}
    if name == "auto":
        return Meaning()
    if name == "float32":
        return Meaning(note="Trained weights are always float32 here. To compute in it too, give --precision fp32.")
    if name not in switches:
        raise UserError(f"it takes auto, bfloat16, float16 or float32, not '{name}'.")
    note = f"A dtype of {name} is only the type to compute in here. The weights that are trained stay in fp32."
    return Meaning({switches[name]: True}, note=note)


def _peft_method(method: str, under: Settings) -> Meaning:
    meanings = {
        "lora": Meaning(defaults={"lora_rank": under.get("lora_rank") or 8}),
        "none": Meaning(defaults={"lora_rank": 0}),
        "full": Meaning({"lora_rank": 0}),
    }
    if method.lower() not in meanings:
        raise UserError(f"it takes lora or none, which is also called full, and not '{method}'.")
    return meanings[method.lower()]


def _use_peft(on: bool, under: Settings) -> Meaning:
    if not on:
        return Meaning({"lora_rank": 0})
    defaults = {"lora_alpha": under.get("lora_alpha", 32.0), "lora_dropout": under.get("lora_dropout", 0.05)}
    return Meaning(defaults=defaults | {"lora_rank": under.get("lora_rank") or 16})


def _lora_target(words: _WORDS, under: Settings) -> Meaning:
    names = tuple(name.strip() for word in words for name in word.split(","))
    return Meaning({"target_modules": ("all-linear",) if names == ("all",) else names})


def _percentage(percent: float, under: Settings) -> Meaning:
    return Meaning({"val_size": percent / 100})


def _max_length(text: str, under: Settings) -> Meaning:
    if text.lower() in _UNSET:
        return Meaning(defaults={name: None for name in ("max_seq_length", "overlong") if name in under})
    length = convert("max_length", int, text)
    return Meaning({"max_seq_length": length}, {"overlong": under.get("overlong") or "truncate"})


def _reward_funcs(names: _WORDS, under: Settings) -> Meaning:
    rewards = []
    for name in names:
        module, _, function = name.rpartition(".")
        if name in ("accuracy_reward", "accuracy"):  # the second is open-r1's
            rewards.append("math")
        elif name in ("reasoning_accuracy_reward", "think_format_reward"):
            rewards.append(f"trl.rewards:{name}")
        elif name == "get_soft_overlong_punishment":
            raise UserError(f"call {name} in a file of yours, and give --reward FILE.py:FUNCTION.")
        elif module and ":" not in name:  # TRL looks for the module in the working directory first
            file = module.replace(".", "/") + ".py"
            rewards.append(f"{file if Path(file).is_file() else module}:{function}")
        else:
            rewards.append(name)
    return Meaning({"reward": tuple(rewards)}, {"objective": under.get("objective") or "grpo"})


def _prompt_column(key: str, under: Settings) -> Meaning:
    """open-r1 makes a user's message of that column."""
    columns = (*under.get("columns", ()), f"prompt={key}")
    return Meaning({"columns": columns}, {"prompt_style": "chat"})


def _datasets(entries: Any, under: Settings) -> Meaning:
    """Read TRL's mixture of data sets. axolotl has a key of this name too, whose entries have a `type`."""
    advice = "List the sources after --data or --dataset_name instead; a row's shape is found from its keys."
    if not isinstance(entries, list) or not all(isinstance(one, dict) and "path" in one for one in entries):
        raise UserError(f"it takes a --config file's list of entries that each have a path. {advice}")
    unknown = {str(key) for entry in entries for key in entry} - {"path", "name", "split"}
    if unknown:
        raise UserError(f"it cannot have {', '.join(sorted(unknown))} in an entry. {advice}")

    settings: Settings = {"dataset_name": tuple(str(entry["path"]) for entry in entries)}
    for theirs, ours in (("name", "dataset_config"), ("split", "dataset_train_split")):
        values = {str(entry.get(theirs) or getattr(Options, ours)) for entry in entries}
        if len(values) > 1:
            raise UserError(f"it must have the same {theirs} in every entry. Or name their files with --data.")
        if any(theirs in entry for entry in entries):
            settings[ours] = values.pop()
    return Meaning(settings)


def _streaming(on: bool, under: Settings) -> Meaning:
    if not on:
        return Meaning()
    return Meaning(note="Nothing is streamed here. The whole split is downloaded and prepared before the first step.")


def _scheduler_kwargs(value: Any, under: Settings) -> Meaning:
    """Read a config file's mapping, or a flag's JSON."""
    text = json.dumps(value, default=str) if isinstance(value, dict) else " ".join(map(str, items_of(value)))
    try:
        given = {} if text.lower() in _UNSET else {**json.loads(text)}
    except (ValueError, TypeError, RecursionError):
        raise UserError("""it takes a JSON object, such as '{"num_decay_steps": 100}'.""") from None

    ours = {"num_decay_steps": "decay_steps", "min_lr_ratio": "min_lr_ratio"}
    trainers_defaults = {"warmup_type": "linear", "decay_type": "cosine", "num_cycles": 0.5}
    settings = {}
    for key, item in given.items():
        if key in ours:
            settings[ours[key]] = convert(ours[key], float, item)
        elif key not in trainers_defaults:
            raise UserError(f"it can have num_decay_steps and min_lr_ratio here, and not {key}.")
        elif item != trainers_defaults[key]:
            raise UserError(f"its {key} can only be {trainers_defaults[key]} here; see learning_rate in train.py.")
    return Meaning(settings)


def _loss_type(name: str, under: Settings) -> Meaning:
    objectives = {"nll": "sft", "chunked_nll": "sft", "sigmoid": "dpo", "ipo": "ipo", "kto": "kto"}
    return Meaning({"objective": objectives[name]} if name in objectives else {"loss_type": name})


def _scale_rewards(text: str, under: Settings) -> Meaning:
    words = {word: "group" if on else "none" for word, on in BOOLEANS.items()}
    return Meaning({"scale_rewards": words.get(text.lower(), text)})


def _resume_from_checkpoint(text: str, under: Settings) -> Meaning:
    return Meaning({"resume_from_checkpoint": text if text.lower() == "true" else ""})


# The table. A key lists the names that have the same rule.

_TORCHRUN = "torchrun --nproc_per_node N shards the model as far as memory needs; --shard_size N is ZeRO-3, and 1 DDP"

TABLE: dict[str, Rule] = {
    # The model and its tokens
    "base_model": Renamed("model"),
    "eos_token": Renamed("eot"),
    "pad_token": Renamed("pad"),
    "chat_template_path": Renamed("chat_template"),
    """trust_remote_code use_fast_tokenizer low_cpu_mem_usage use_cache tokenizer_type
    bnb_4bit_quant_storage""": Idle("loading"),
    "model_type": Refused("--model gives the type, and --from_scratch new weights", unless="AutoModelForCausalLM"),
    "config_name config_overrides": Refused("edit config.json in a copy of the --model, and add --from_scratch"),
    "model_init_kwargs": Refused("use --revision and --precision, or edit config.json in a copy of the model"),
    "is_encoder_decoder": Refused("only decoders are trained", unless="false"),
    "template": Refused("the model's own chat template is used, or --chat_template FILE"),
    "special_tokens tokens": Refused("use --eot, --pad, --add_special_tokens and --add_tokens"),
    "token hub_token use_auth_token hf_hub_token push_to_hub_token": Refused(
        "run `hf auth login` or set HF_TOKEN, since a run records its options"
    ),
    # The data
    "datasets": Means(None, _datasets, "--dataset_name, with each entry's path"),
    "val_set_size test_split_size": Renamed("val_size"),
    "eval_dataset": Renamed("eval_data"),
    "dataset_prompt_column prompt_column": Means(str, _prompt_column, "--columns prompt=KEY, with --prompt_style chat"),
    "default_system default_system_message": Renamed("system_prompt"),
    "validation_split_percentage": Means(float, _percentage, "--val_size, in percent"),
    "sequence_len": Renamed("max_seq_length"),
    "max_length cutoff_len": Means(str, _max_length, "--max_seq_length, with --overlong truncate"),
    "streaming dataset_streaming": Means(bool, _streaming, "the split is downloaded whole, and a note says so"),
    "completion_only_loss": Means(bool, _completion_only_loss, "false is --train_on_inputs"),
    "train_on_prompt": Renamed("train_on_inputs"),
    "train_sampling_strategy": Means(
        str, _one_of("shuffle", random=True, sequential=False), "sequential is --shuffle false"
    ),
    """overwrite_cache remove_unused_columns label_names length_column_name padding_free pad_to_multiple_of
    padding_value pad_to_sequence_len eval_packing eval_sample_packing dataset_prepared_path preprocessing_batch_size
    dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor
    dataloader_multiprocessing_context dataloader_in_order""": Idle("reading and batching"),
    "assistant_only_loss": Refused("only replies are trained, unless you give --train_on_inputs", unless="true"),
    "mask_history": Refused("every reply is trained; give earlier ones a weight of 0 in the rows", unless="false"),
    "truncation_mode": Refused("--overlong truncate keeps a row's start", unless="keep_start"),
    "max_prompt_length": Refused("--max_seq_length bounds a prompt and its reply together"),
    "packing_strategy": Refused("no row is split; --batch_tokens fills each step with whole ones", unless="bfd"),
    "sample_packing neat_packing": Refused("--batch_tokens fills each step to a number of tokens", unless="false"),
    "group_by_length": Refused("there is no padding for it to save, so leave it out", unless="false"),
    "shuffle_dataset": Refused("--shuffle false keeps the rows in their order", unless="true"),
    "dataloader_drop_last": Refused("an epoch's last step takes the examples that are left", unless="false"),
    "keep_linebreaks": Refused("a text file is read as it is, or by --text_split line", unless="true"),
    "max_samples": Refused("--max_train_samples limits all sources together, and SOURCE::0.25 takes a share of one"),
    "dataset_dir data_config_path dataset_kwargs": Refused("name the files after --data; see also --columns"),
    # Steps and the optimizer
    "num_epochs": Renamed("num_train_epochs"),
    "micro_batch_size": Renamed("per_device_train_batch_size"),
    "lr_scheduler": Renamed("lr_scheduler_type"),
    "optim optimizer": Refused(
        "the optimizer is AdamW with fp32 state; examples/muon.py shows how to use another",
        unless="adamw_torch adamw_torch_fused adamw_apex_fused paged_adamw_32bit",
    ),
    "optim_args optim_target_modules": Refused("AdamW has --adam_beta1, --adam_beta2 and --adam_epsilon"),
    "adafactor": Refused("the optimizer is AdamW; examples/muon.py shows how to use another", unless="false"),
    "lr_scheduler_kwargs": Means(None, _scheduler_kwargs, "num_decay_steps is --decay_steps; min_lr_ratio is the same"),
    "average_tokens_across_devices": Refused("the loss is always a mean over the whole step", unless="true"),
    "label_smoothing_factor label_smoothing": Refused("labels are not smoothed; see losses.py", unless="0"),
    "neftune_noise_alpha": Refused("no noise is added to embeddings, though there is --dropout", unless="0"),
    "router_aux_loss_coef": Refused("there is no balancing loss, so leave it out", unless="0"),
    "disable_dropout": Means(bool, _disable_dropout, "true is --dropout 0 --lora_dropout 0, and false is refused"),
    "ignore_data_skip": Refused("a resumed run goes on where it was, at no cost, so leave it out", unless="false"),
    "full_determinism": Refused("--seed fixes every draw, but a GPU's kernels may round differently", unless="false"),
    # LoRA
    "use_peft": Means(bool, _use_peft, "LoRA with TRL's rank 16, alpha 32 and dropout 0.05, unless they are given"),
    "peft_method finetuning_type": Means(str, _peft_method, "lora is --lora_rank 8, unless a rank is given"),
    "lora_target_modules": Renamed("target_modules"),
    "lora_target": Means(_WORDS, _lora_target, "--target_modules, between commas"),
    "lora_modules_to_save": Renamed("modules_to_save"),
    "adapter": Refused("--lora_rank turns LoRA on, and --load_in_4bit makes it QLoRA"),
    "adapter_name_or_path lora_model_dir": Refused("give the adapter's folder as --model"),
    "lora_target_linear": Refused("--target_modules chooses the matrices, and by default takes all", unless="true"),
    "lora_task_type": Refused("only causal language models are trained", unless="CAUSAL_LM"),
    "use_rslora": Refused("multiply --lora_alpha by the square root of the rank, which is the same", unless="false"),
    "use_dora": Refused("there is only plain LoRA, so leave it out", unless="false"),
    "load_in_8bit quantization_bit": Refused("the one quantized form is --load_in_4bit", unless="false"),
    "bnb_4bit_compute_dtype": Refused("use --precision"),
    # Preferences
    "stage": Means(str, _one_of("objective", pt="sft", sft="sft", dpo="dpo", kto="kto"), "--objective"),
    "rl": Renamed("objective"),
    "loss_type": Means(str, _loss_type, "nll, sigmoid, ipo and kto choose the --objective"),
    "pref_beta": Renamed("beta"),
    "pref_loss": Refused("--objective chooses dpo, ipo, orpo or simpo", unless="sigmoid"),
    "precompute_ref_log_probs precompute_ref_batch_size": Idle("the reference pass"),
    "loss_weights ld_alpha rpo_alpha": Refused("a run has one loss, which --objective chooses; see losses.py"),
    "use_weighting cpo_alpha alpha pref_ftx": Refused("the losses have no such term; see losses.py", unless="0"),
    "f_divergence_type": Refused("DPO uses the reverse KL; see losses.py", unless="reverse_kl"),
    "sync_ref_model": Refused("the reference is always the model that the run started from", unless="false"),
    "ref_model ref_model_name_or_path": Refused("the reference is always the model that the run started from"),
    """f_alpha_divergence_coef discopop_tau ref_model_mixup_alpha ref_model_sync_steps sapo_temperature_neg
    sapo_temperature_pos vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg entropy_coef_min entropy_coef_max
    entropy_coef_delta entropy_target""": Idle("settings of something that is refused"),
    # GRPO
    "reward_funcs": Means(
        _WORDS, _reward_funcs, "--reward, with --objective grpo; accuracy_reward is math, and a.b is a.py:b"
    ),
    "scale_rewards": Means(str, _scale_rewards, "true is group, and false is none"),
    """use_vllm vllm_mode vllm_model_impl vllm_enable_sleep_mode vllm_server_base_url vllm_server_host vllm_server_port
    vllm_server_timeout vllm_group_port vllm_gpu_memory_utilization vllm_max_model_length vllm_tensor_parallel_size
    vllm_importance_sampling_correction vllm_importance_sampling_mode vllm_importance_sampling_clip_max
    vllm_importance_sampling_clip_min vllm_importance_sampling_cap use_transformers_paged cache_implementation
    use_transformers_continuous_batching transformers_continuous_batching_config ds3_gather_for_generation
    """: Idle("other samplers"),
    "reward_model_name_or_path": Refused("give the model to --reward"),
    "steps_per_generation generation_batch_size": Refused(
        "a rollout is one step's; see --batch_size and --num_iterations"
    ),
    "min_p generation_kwargs vllm_structured_outputs_regex": Refused(
        "sampling has --temperature, --top_k, --top_p and --repetition_penalty", unless="0"
    ),
    "delta off_policy_mask_threshold": Refused("only --epsilon and --epsilon_high bound the ratio, so leave it out"),
    "importance_sampling_level": Refused("ratios are taken for each token, so leave it out", unless="token"),
    "multi_objective_aggregation": Refused("rewards are summed by --reward_weights", unless="sum_then_normalize"),
    "top_entropy_quantile": Refused("every token of a reply is trained; see losses.py", unless="1"),
    "entropy_coef use_adaptive_entropy": Refused("there is no entropy bonus; see losses.py", unless="0"),
    "use_bias_correction_kl": Refused("the KL term always has that correction", unless="true"),
    "cast_lm_head_to_fp32": Refused("--precision sets the type of the head as of the rest", unless="false"),
    # Precision and hardware
    "dtype torch_dtype": Means(str, _dtype, "bfloat16 and float16 set --precision"),
    "use_flash_attn": Means(bool, _use_flash_attn, "false is --attention portable"),
    "use_cpu no_cuda": Means(bool, _use_cpu, "--device cpu"),
    "torch_compile": Renamed("compile"),
    "activation_checkpointing": Renamed("gradient_checkpointing"),
    """attn_implementation flash_attn flash_attention use_liger_kernel enable_liger_kernel liger_kernel_config
    torch_compile_backend torch_compile_mode gradient_checkpointing_kwargs activation_checkpointing_kwargs
    gradient_checkpointing_use_reentrant activation_offloading torch_empty_cache_steps auto_find_batch_size
    per_device_eval_batch_size eval_batch_size eval_accumulation_steps bf16_full_eval fp16_full_eval
    """: Idle("kernels and memory"),
    """local_rank ddp_backend ddp_timeout ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers
    ddp_static_graph ignore_bias_buffers""": Idle("process groups"),
    "fsdp": Refused(_TORCHRUN, unless="false"),
    "deepspeed fsdp_config accelerate_config accelerator_config parallelism_config": Refused(_TORCHRUN),
    "num_processes num_machines": Refused(_TORCHRUN, unless="1"),
    "pure_bf16": Refused("trained weights stay in fp32; --precision bf16 computes in bf16", unless="false"),
    # Evaluating, logging and saving
    """eval_on_start prediction_loss_only eval_do_concat_batches eval_use_gather_object include_for_metrics
    batch_eval_metrics generate_during_eval logging_first_step logging_dir log_on_each_node logging_nan_inf_filter
    log_level log_level_replica disable_tqdm debug skip_memory_metrics include_tokens_per_second plot_loss
    include_num_input_tokens_seen run_name project trackio_space_id trackio_bucket_id trackio_static_space_id
    log_multimodal num_completions_to_print log_unique_prompts""": Idle("logging"),
    """save_only_model save_safetensors save_on_each_node enable_jit_checkpoint restore_callback_states_from_checkpoint
    hub_strategy hub_always_push""": Idle("saving"),
    "resume_from_checkpoint": Means(str, _resume_from_checkpoint, "true and false both leave it to --output_dir"),
    "eval_delay": Refused("evaluation starts before the first step; see --eval_steps", unless="0"),
    "evals_per_epoch saves_per_epoch": Refused("use --eval_steps and --save_steps, which may be a share of the run"),
    "early_stopping_threshold": Refused("any gain counts as better; see --early_stopping_patience", unless="0"),
    "do_predict predict_with_generate": Refused("use generate.py --prompt_file, or --reward", unless="false"),
    "hub_revision": Refused("--push_to_hub uploads to the main branch", unless="main"),
    "log_completions_hub_repo": Refused("replies are kept in the run's rollouts.jsonl, and not uploaded"),
    "wandb_project wandb_entity wandb_name": Refused("give --report_to wandb, and set wandb's own WANDB_ variables"),
}
RULES = {name: rule for names, rule in TABLE.items() for name in names.split()}


class Translator:
    """A translator reads, for one command, the names and values that the core's reader does not know."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.idle: list[str] = []
        self.command = ""  # as in `trl kto --dataset_name ...`

    def read_leading_words(self, given: Settings) -> Settings:
        """Read the words before the first flag: TRL's command, which is the objective, and a file of options."""
        given = dict(given)
        for word in given.pop(LEADING):
            if word in ("sft", "dpo", "kto", "grpo") and not self.command:
                self.command = word
                given[LEADING] = word
            elif word.lower().endswith((".yaml", ".yml", ".toml", ".json")) and "config" not in given:
                given["config"] = word
            else:
                self.reader.mistakes.append(f"'{word}' follows no option. Options look like --model NAME; see --help.")
        return given

    def translate(self, theirs: Settings, settings: Settings, under: Settings) -> Settings:
        """Add what their options mean to `settings`, and return those that are unknown here too."""
        unknown = {}
        defaults: Settings = {}
        for spelling, value in theirs.items():
            name = spelling
            if name not in RULES and value == []:  # Trainer's scripts turn an option off with a bare --no_NAME
                name, value = name.removeprefix("no_"), "false"

            if name == LEADING:
                defaults.setdefault("objective", under.get("objective") or self.command)
            elif name not in RULES:
                unknown[spelling] = value
            else:
                with self.reader.noting():
                    meaning = _meaning_of(name, value, under)
                    for ours, setting in meaning.settings.items():
                        if ours in ("bf16", "fp16"):  # a --dtype counts, and not a switch that is merely off
                            settings.pop(ours, None)
                        if ours == "columns":  # it adds to those of the flag
                            setting += settings.pop(ours, ())
                        assign(settings, ours, setting, spelling)
                    defaults |= meaning.defaults
                    if meaning.note:
                        self.reader.notes.append(meaning.note)
                    if meaning == Meaning():
                        self.idle.append(spelling)

        settings |= defaults | settings
        return unknown

    def review(self, options: Options) -> None:
        """Add the mistakes and the notes that depend on all the options together."""
        written = self.reader.written
        texts = {name: " ".join(map(str, items_of(value))) or "true" for name, value in written.items()}
        turned_on = {name for name, text in texts.items() if BOOLEANS.get(text.lower())}

        mistake = self.reader.mistakes.append
        if self.command and self.command != {"ipo": "dpo"}.get(str(options.objective), options.objective):
            mistake(f"The command starts with {self.command}, but asks for {options.objective}. Leave out one.")
        if "assistant_only_loss" in turned_on and options.train_on_inputs:
            mistake("--assistant_only_loss trains only replies, and another option prompts too. Leave out one.")
        if "shuffle_dataset" in turned_on and not options.shuffle:
            mistake("--shuffle_dataset shuffles the rows, and another option keeps their order. Leave out one.")
        if "lora_target_linear" in turned_on and options.is_set("target_modules"):
            mistake("--lora_target_linear adapts every matrix, and another option names some. Leave out one.")

        # These names mean something else in another trainer.
        note = self.reader.notes.append
        if self.idle:
            note(f"These change nothing here: --{', --'.join(dict.fromkeys(self.idle))}.")
        for name in ("max_length", "cutoff_len"):
            if name in written and options.overlong == "truncate":
                note(f"--{name} cuts long rows (--overlong truncate). Plain text is split into blocks of that length.")
        if "validation_split_percentage" in written and options.dataset_name:
            note("--validation_split_percentage holds out training rows here, even if there is a validation split.")
        if "use_peft" in turned_on and not options.is_set("target_modules"):
            note("--use_peft adapts every matrix here, and in TRL as a rule only two. --target_modules chooses.")


def _meaning_of(name: str, value: Any, under: Settings) -> Meaning:
    """Return what an option in RULES means, or raise its refusal. `under` is what a --config has set."""
    rule = RULES[name]
    texts = [str(item) for item in items_of(value)]
    if isinstance(rule, Renamed):
        return Meaning({rule.ours: convert(name, Options.table()[rule.ours].type, value)})
    if isinstance(rule, Means):
        value = convert(name, rule.kind, value) if rule.kind else value
        try:
            return rule.meaning(value, under)
        except UserError as error:
            raise UserError(f"--{name}: {error}") from None
    if isinstance(rule, Idle):
        # A mistyped flag must not vanish among its values, nor a file that was meant for the option before.
        if len(texts) > 1 and name not in ("debug", "label_names", "include_for_metrics"):
            raise UserError(f"--{name} takes one value, and got {len(texts)}. Put a value with spaces in quotes.")
        for text in filter(os.path.isfile, texts):
            raise UserError(f"--{name} takes no file, and is followed by {text}. Put that after its own option.")
        return Meaning()

    # The message leaves the value out, since it may be a secret.
    text = " ".join(texts) if texts else "true"
    harmless = rule.unless.split()
    if text.lower() in _UNSET or _plain(text) in map(_plain, harmless):
        return Meaning()
    problem = f"can only be {' or '.join(harmless)}" if harmless else "has no meaning"
    raise UserError(f"--{name} {problem} here: {rule.instead}.")


def _plain(text: str) -> str | float:
    """Return the same thing for all spellings of a value, such as False, no, 0 and 0.0."""
    try:
        return float(BOOLEANS.get(text.lower(), text))
    except ValueError:
        return text.lower()
