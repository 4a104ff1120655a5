"""Every option, with all that is known of it. This imports no torch; command_line.py reads flags into `Options`.

To add an option, add a line to `Options`, or to a subclass in your own script. Declare it with one of these:

    recipe(...)    it changes what is learned, so a resumed run must keep it. So must it keep a plain opt(...)
    encoding(...)  it changes which tokens a row becomes, so it is part of the cache's key
    free(...)      it leaves the weights alone, or it names an input that is compared by its fingerprint

A help text is whole sentences. --help adds the default, so the text names it only where it is None or empty.
"""

import json
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

from support import UserError
from support.rows.messages import with_booleans

NO_SPLIT = "none"  # as a --dataset_test_split
HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?(@.+)?")

LENGTH = ("max_steps", "num_train_epochs")
PER_DEVICE = ("per_device_train_batch_size", "gradient_accumulation_steps")
_EPISODES = "episode tools environment_factory"
_REWARDS = "reward episode environment_factory"  # each may give scores

# The defaults that an objective changes.
DEFAULTS_UNDER: dict[str, dict[str, Any]] = {
    "grpo": {"beta": 0.0, "temperature": 1.0},
}


class Option(NamedTuple):
    """One option's declaration. Where a field lists several words, spaces separate them."""

    name: str
    type: Any
    default: Any  # None means that the value is worked out at start-up
    help: str = ""
    aliases: str = ""
    choices: str = ""
    low: float = 0  # the bounds of a number, inclusive
    high: float = math.inf
    needs: str = ""  # it has no effect unless one of these options is set
    replaces: str = ""  # as a flag, it also overrides these keys of a --config file
    tag: str = ""  # "recipe", "encoding", "free", or "dangerous" if it is free but deletes or publishes files
    heading: str = ""  # in --help; it also covers the options that follow


def opt(default: Any, help: str, **more: Any) -> Any:
    """Declare an option. The keywords are the fields of `Option`."""
    return field(default=default, metadata={"help": help, **more})


recipe = partial(opt, tag="recipe")
encoding = partial(opt, tag="encoding")
free = partial(opt, tag="free")


@dataclass(frozen=True)
class Options:
    """All the options of a run."""

    # Model
    model: str = free(
        "",
        "The model to start from: a folder, a hub id, or an adapter folder to go on training. It has no default.",
        aliases="model_name_or_path",
        heading="Model",
    )
    revision: str = free(
        "", "The model's branch, tag or commit on the hub. By default it is the main branch.", aliases="model_revision"
    )
    tokenizer: str = free(
        "",
        "A folder or hub id to take the tokenizer from. By default it is the model's own.",
        aliases="tokenizer_name_or_path tokenizer_name",
    )
    from_scratch: bool = recipe(False, "Take only the model's config, and start from random weights.")
    eot: str = recipe(
        "", "The token that ends a document or a reply. By default it is the model's own, or else <|endoftext|>."
    )
    pad: str = free(
        "", "The pad token. By default it is the model's own, or else <|endoftext|>, or else the end token."
    )
    add_special_tokens: tuple[str, ...] = recipe((), "Special tokens to add to the vocabulary.")
    add_tokens: tuple[str, ...] = recipe(
        (), "Ordinary tokens to add to the vocabulary. Unlike special ones, they are kept in decoded text."
    )
    reuse_reserved_tokens: bool = recipe(
        True, "Put added tokens in the model's unused reserved slots before growing the vocabulary."
    )
    chat_template: str = free(
        "", "A Jinja file to format chats with, or the word chatml. By default it is the model's own, or else ChatML."
    )
    chat_template_kwargs: str = encoding(
        "", """Variables for the chat template, as JSON, such as '{"enable_thinking": false}'."""
    )

    # Data
    data: tuple[str, ...] = free(
        (),
        "What to train on: files, folders, globs or URLs. SOURCE::3 takes a source three times an epoch.",
        aliases="training_data_path train_file dataset",
        replaces="dataset_name dataset_config dataset_train_split dataset_test_split",
        heading="Data",
    )
    eval_data: tuple[str, ...] = free(
        (),
        "What to evaluate on: files, folders, globs or URLs.",
        aliases="validation_data_path validation_file",
        replaces="val_size dataset_test_split",
    )
    val_size: float = free(
        0.0,
        "Hold out this many training rows for evaluation, or this fraction of them if it is below 1.",
        replaces="eval_data dataset_test_split",
    )
    dataset_name: tuple[str, ...] = free(
        (),
        "Data sets to train on, as `datasets` names them: a hub id, or a folder that holds splits. A file will do too.",
        replaces="data",
    )
    dataset_config: str = free(
        "",
        "Which config of --dataset_name to use. By default it is the data set's default one.",
        aliases="dataset_config_name",
        needs="dataset_name",
    )
    dataset_train_split: str = free("train", "The split of --dataset_name to train on.", needs="dataset_name")
    dataset_test_split: tuple[str, ...] = free(
        (NO_SPLIT,),
        "The split of --dataset_name to evaluate on; of several, the first that it has. Unless this is given, an "
        "option that asks for evaluation, such as --eval_steps, takes test or else validation.",
        needs="dataset_name",
        replaces="eval_data val_size",
    )
    max_train_samples: int | None = free(
        None, "Train on only the first so many examples. By default all are used.", low=1
    )
    max_eval_samples: int | None = free(
        None,
        "Evaluate on only the first so many examples. By default all are used.",
        low=1,
        needs=f"eval_data val_size dataset_name {_REWARDS}",
    )
    allow_eval_overlap: bool = free(False, "Train on rows whose prompt is held out too. --val_size then splits by row.")
    dedup: bool = free(False, "Remove duplicate rows, and any copy of a held-out row.")
    cache_dir: str = free("", "The folder that prepared data is kept in. By default it is ~/.cache/plaintune.")
    dataset_num_proc: int | None = free(
        None,
        "How many processes prepare a large source. By default there is one for each core, up to 16.",
        aliases="preprocessing_num_workers",
        low=1,
    )
    max_seq_length: int | None = encoding(
        None,
        "The most tokens in a sequence, and the size of the blocks that plain text is cut in. By default it is the "
        "model's own limit, but at most 4096.",
        aliases="block_size context_size",
        low=2,
    )
    min_length: int = encoding(0, "Drop examples that have fewer tokens than this.")
    overlong: str | None = encoding(
        None,
        "What to do with a row that is longer than --max_seq_length. By default it is dropped, but the run stops if "
        "that would drop more than a tenth of the rows.",
        choices="drop truncate error",
    )
    columns: tuple[str, ...] = encoding(
        (),
        "Read your rows' keys as known ones, as in prompt=Q completion=A. A dotted path, as in answer=a.b, reaches "
        "into a nested value. An empty name, as in history=, ignores that key.",
    )
    system_prompt: str = encoding("", "A system message for rows that have none. Prompts then use the chat template.")
    dataset_text_field: str = encoding("text", "The key that holds a row's plain text.")
    data_formatter_template: str = encoding(
        "", "Make plain text of each row by filling in its keys, as in 'Q: {{question}} A: {{answer}}'."
    )
    response_template: str = encoding("", "In plain text, train only on what follows this marker.")
    instruction_template: str = encoding(
        "", "With --response_template, stop training at this marker until the next response begins."
    )
    prompt_style: str = encoding(
        "auto",
        "How prompts are wrapped. With auto, Alpaca rows use the chat template if the model has one; with alpaca, "
        "they use the Alpaca prompt; with chat, every prompt uses the chat template.",
        choices="auto alpaca chat",
    )
    train_on_inputs: bool = encoding(False, "Train on the prompts as well as on the replies.")
    text_split: str = encoding(
        "file",
        "Whether a document is a whole text file, each of its lines, or each of its paragraphs.",
        choices="file line paragraph",
    )
    cross_document_attention: bool = encoding(False, "Let the documents in a block of plain text attend to each other.")
    token_dtype: str = encoding(
        "auto",
        "The type of the ids in .tokens files. With auto, the size of the vocabulary decides.",
        choices="auto uint16 uint32",
    )
    skip_bad_rows: bool = encoding(False, "Count and skip rows that cannot be read, instead of stopping at the first.")
    # From the next line on, the name `encoding` is this option, so declare any other with that tag above it.
    encoding: str = encoding("utf-8", "The encoding of text files, such as cp1250. UTF-8 may start with a BOM.")

    # Recipe
    objective: str | None = recipe(
        None,
        "The loss to train with: sft, dpo, ipo, orpo, simpo, kto, grpo, or one that you add. By default it is dpo for "
        "preference pairs, kto for the labelled rows of a --dataset_name, and otherwise sft.",
        heading="Recipe",
    )
    beta: float = recipe(
        0.1, "The beta of the preference objectives. Under grpo it is the weight of the KL term, and 0 unless given."
    )
    simpo_gamma: float = recipe(0.5, "The margin that SimPO wants between the chosen and the rejected reply.")
    desirable_weight: float = recipe(1.0, "The weight that KTO gives a row labelled true.")
    undesirable_weight: float = recipe(1.0, "The weight that KTO gives a row labelled false.")
    batch_size: int | None = recipe(
        None,
        "The examples in a step, over all ranks: rows, blocks of plain text, or grpo's prompts. By default it is 32.",
        low=1,
        replaces="batch_tokens per_device_train_batch_size gradient_accumulation_steps",
    )
    batch_tokens: int | None = recipe(
        None,
        "Fill each step to this many tokens. By default --batch_size sizes the steps instead.",
        low=1,
        replaces="batch_size per_device_train_batch_size gradient_accumulation_steps",
    )
    per_device_train_batch_size: int | None = free(
        None,
        "Set the batch size as Trainer does: to this, times --gradient_accumulation_steps, times the ranks. Under "
        "grpo it counts replies. By default it is 8 if that other option is given.",
        low=1,
        replaces="batch_size batch_tokens",
    )
    gradient_accumulation_steps: int | None = free(
        None,
        "Multiply --per_device_train_batch_size by this. It changes the batch size, and not the memory that is used. "
        "By default it is 1.",
        low=1,
        replaces="batch_size batch_tokens",
    )
    num_train_epochs: float = recipe(
        1.0, "How many times to go through the data.", aliases="epochs", replaces="max_steps"
    )
    max_steps: int = recipe(
        -1,
        "Train for this many steps, whatever the epochs. With 0 the run only evaluates, and with -1 the epochs decide.",
        low=-1,
    )
    shuffle: bool = recipe(True, "Put the examples in a new random order for each epoch.")
    learning_rate: float | None = recipe(
        None,
        "The peak learning rate. By default it is 2e-5, or 2e-4 with LoRA; for preferences and grpo it is 1e-6, or "
        "1e-5 with LoRA.",
        aliases="lr",
    )
    lr_scheduler_type: str = recipe(
        "linear",
        "How the learning rate changes after the warm-up.",
        choices="linear cosine constant constant_with_warmup warmup_stable_decay",
    )
    warmup_steps: float = recipe(
        0.0,
        "Raise the learning rate from 0 over this many steps, or over this fraction of the run if it is below 1.",
        replaces="warmup_ratio",
    )
    warmup_ratio: float = recipe(
        0.0, "Raise the learning rate from 0 over this fraction of the run.", high=1, replaces="warmup_steps"
    )
    decay_steps: float = recipe(
        0.2, "Under warmup_stable_decay, decay over this many last steps, or this fraction of the run if it is below 1."
    )
    min_lr_ratio: float = recipe(0.0, "End the decay at this fraction of the peak learning rate.", high=1)
    weight_decay: float = recipe(0.0, "AdamW's weight decay, which is not applied to biases and norms.")
    max_grad_norm: float = recipe(1.0, "Clip the gradient to this norm. With 0 it is not clipped.")
    adam_beta1: float = recipe(0.9, "The decay rate of AdamW's average of the gradients.", high=0.999999)
    adam_beta2: float = recipe(0.999, "The decay rate of AdamW's average of the squared gradients.", high=0.999999)
    adam_epsilon: float = recipe(1e-8, "The small number that AdamW adds to its denominator.")
    seed: int = recipe(42, "The seed for new weights, dropout and sampling.", high=2**32 - 1)
    data_seed: int | None = recipe(
        None, "The seed for the held-out split and the order of the rows. By default it is --seed.", high=2**32 - 1
    )

    # Rewards
    reward: tuple[str, ...] = free(
        (),
        "How to score the model's replies: exact, contains, number, math, a reward model, or FILE.py:FUNCTION. Any "
        "objective scores replies to the held-out rows with it, and grpo trains on it.",
        replaces="reward_weights",
        heading="Rewards",
    )
    reward_weights: tuple[str, ...] = free(
        (), "A weight for each reward; the score is their weighted sum. By default each is 1.", needs="reward"
    )
    max_completion_length: int = free(
        512, "The most tokens in a reply that is sampled to be scored or trained on.", low=1
    )
    num_generations_eval: int | None = free(
        None, "Score this many sampled replies to each held-out row. By default one is greedy.", low=1, needs=_REWARDS
    )

    # GRPO
    num_generations: int = recipe(8, "How many replies grpo samples for each prompt.", low=1, heading="GRPO")
    loss_type: str = recipe(
        "dapo",
        "What grpo divides its loss by: the step's reply tokens (dapo), its replies times --max_completion_length "
        "(dr_grpo), or each reply's own length (grpo).",
        choices="dapo dr_grpo grpo",
    )
    scale_rewards: str = recipe(
        "group",
        "Whether grpo divides advantages by the spread of rewards in each prompt's group, in the whole batch, or not "
        "at all.",
        choices="group batch none",
    )
    mask_truncated_completions: bool = recipe(
        False, "Under grpo, do not train on a reply that was cut off at the length limit."
    )
    num_iterations: int = recipe(1, "How many updates grpo makes with each rollout. Each is a step.", low=1)
    epsilon: float = free(0.2, "How far below 1 grpo clips a token's ratio of probabilities, in later updates.")
    epsilon_high: float | None = free(None, "How far above 1 it clips that ratio. By default this is --epsilon.")
    episode: str = opt("", "Play FILE.py:FUNCTION on each row: an async function that asks the model.", tag="encoding")
    tools: tuple[str, ...] = recipe((), "Functions that the model may call, each as FILE.py:FUNCTION.")
    environment_factory: str = opt("", "FILE.py:CLASS, whose methods are each episode's tools.", tag="encoding")
    max_tool_calling_iterations: int | None = free(
        None, "The most rounds of calls. By default only the length limits them.", needs="tools environment_factory"
    )
    episode_timeout: float | None = free(
        None, "End an episode after this many seconds. By default it has no limit.", low=1e-9, needs=_EPISODES
    )
    max_concurrent_episodes: int | None = free(
        None, "How many episodes a rank plays at once. By default it is all of them.", low=1, needs=_EPISODES
    )
    log_completions: bool = free(False, "Keep every group in rollouts.jsonl, and not only a few of each logged step.")

    # LoRA
    lora_rank: int = recipe(
        0,
        "Train LoRA adapters of this rank. With 0, every weight is trained instead.",
        aliases="r lora_r",
        heading="LoRA",
    )
    lora_alpha: float | None = recipe(
        None, "Scale each adapter's update by this, divided by the rank. By default it is twice the rank.", low=1e-9
    )
    lora_dropout: float = recipe(0.0, "The rate of dropout on the adapters' inputs.", high=0.99)
    target_modules: tuple[str, ...] = recipe(
        ("all-linear",), "The matrices that get an adapter, by their names in the checkpoint, such as q_proj v_proj."
    )
    target_parameters: tuple[str, ...] = recipe(
        (),
        "Stacked experts that get adapters too. Give experts for all, or peft's names, such as experts.down_proj.",
        aliases="lora_target_parameters",
    )
    modules_to_save: tuple[str, ...] = recipe((), "Modules to train in full beside the adapters, such as lm_head.")
    train_token_rows: bool = recipe(
        True, "With LoRA, also train the embeddings of new tokens. vLLM cannot serve an adapter that has them."
    )
    load_in_4bit: bool | None = recipe(
        None, "Hold the frozen matrices in 4 bits, which needs LoRA. By default it is off, unless --model was saved so."
    )
    bnb_4bit_quant_type: str | None = recipe(
        None, "The 16 levels that a 4-bit weight can take. By default they are nf4's.", choices="nf4 fp4"
    )
    use_bnb_nested_quant: bool | None = recipe(
        None,
        "Hold the scales of 4-bit weights in 8 bits, and not in 32. By default this is on.",
        aliases="bnb_4bit_use_double_quant",
    )

    # Precision and hardware
    dropout: float = recipe(
        0.0,
        "The rate of dropout on embeddings and residual branches. The rates in the model's config are not used.",
        high=0.99,
        heading="Precision and hardware",
    )
    precision: str = free(
        "auto",
        "The type to compute in. With auto it is bf16 where the hardware has it, fp16 on older GPUs, and otherwise "
        "fp32.",
        choices="auto bf16 fp16 fp32",
    )
    device: str = free("auto", "Where to compute. With auto it is a GPU if there is one.", choices="auto cuda mps cpu")
    tf32: bool = free(False, "Let fp32 matrix products on CUDA use the faster and less exact TF32.")
    gradient_checkpointing: bool | None = free(
        None,
        "Save memory by computing activations again in the backward pass. By default this is done if the run would "
        "not fit otherwise.",
    )
    shard_size: int | None = free(
        None,
        "How many ranks share one copy of the model, where 1 is DDP. By default it is as few as the GPUs' memory "
        "allows, or on a CPU the ranks of one node.",
        low=1,
    )
    compile: bool | None = free(
        None,
        "Compile the blocks and the loss. By default this is done if the run is long enough to repay the wait. On a "
        "GPU the loss and a few other small functions are compiled in any case.",
    )
    micro_batch_tokens: int | None = free(
        None,
        "The most tokens in one forward pass. Lower it to save memory; the result stays the same. By default it "
        "follows from the free memory.",
        low=1,
    )
    packing: bool = free(
        True,
        "Lay examples end to end, with no padding. With false they are padded on the right, which is slower and gives "
        "the same result.",
    )
    share_prefixes: bool = free(True, "Compute a prefix that several sequences share only once.")
    output_hidden_states: bool = free(
        False, "Give a loss of your own every layer's state at every token, the end token included, as batch.states."
    )
    attention: str = free(
        "auto",
        "The attention back end. With auto it is the first of the others that works on this machine.",
        choices="auto varlen flex portable",
    )

    # Output
    config: str = free(
        "",
        "Read options from this YAML, TOML or JSON file, or from an earlier run's run.json. Flags override it.",
        heading="Output",
    )
    output_dir: str = free(
        "",
        "The folder for the model, checkpoints and logs. The same command with the same folder resumes. By default it "
        "is a new folder under runs/.",
    )
    overwrite_output_dir: bool = free(
        False, "Start afresh in --output_dir, and delete the earlier run once this one has a model.", tag="dangerous"
    )
    resume_from_checkpoint: str = free(
        "",
        "The checkpoint folder to go on from. In a new --output_dir it starts a branch, which may have another recipe "
        "or other data. By default it is the newest whole one in --output_dir.",
    )
    allow_reward_change: bool = free(False, "Resume although a reward, or a column that it reads, has changed.")
    logging_strategy: str = free(
        "steps", "Whether to log every --logging_steps, after each epoch, or never.", choices="steps epoch no"
    )
    logging_steps: float = free(
        10.0,
        "Log after this many steps, or after this fraction of the run if it is below 1.",
        low=1e-9,
        replaces="logging_strategy",
    )
    eval_strategy: str = free(
        "steps",
        "Whether to evaluate every --eval_steps, after each epoch, or only at the end.",
        aliases="evaluation_strategy",
        choices="steps epoch no",
    )
    eval_steps: float = free(
        0.1,
        "Evaluate after this many steps, or after this fraction of the run if it is below 1.",
        low=1e-9,
        replaces="eval_strategy",
    )
    report_to: tuple[str, ...] = free(
        (), "Send the metrics to these trackers, as well as to metrics.jsonl.", choices="none tensorboard wandb"
    )
    save_strategy: str = free(
        "steps",
        "Whether to save a checkpoint every --save_steps, after each epoch, or never. Unless it is never, the last "
        "step is saved too, so that the run can be extended.",
        choices="steps epoch no",
    )
    save_steps: float = free(
        500.0,
        "Save a checkpoint after this many steps, or after this fraction of the run if it is below 1.",
        low=1e-9,
        replaces="save_strategy",
    )
    save_minutes: float = free(
        30.0, "Also save a checkpoint when this many minutes have passed since the last. With 0, time does not count."
    )
    save_total_limit: int | None = free(
        None, "Keep this many checkpoints, or with 0 all. By default it is 2, or a resumed run's own.", tag="dangerous"
    )
    keep_checkpoints: tuple[str, ...] = free(
        (), "Save a checkpoint after each of these steps, and never delete it. A resumed run keeps its own list too."
    )
    save_dtype: str = free(
        "auto",
        "The type of the exported weights. With auto it is that of the model that training started from.",
        choices="auto bf16 fp16 fp32",
    )
    merge: bool = free(True, "After LoRA, export the merged model as well as adapter/.")
    push_to_hub: bool = free(
        False, "Upload the finished model to the Hugging Face hub, once it is safe on disk.", tag="dangerous"
    )
    hub_model_id: str = free(
        "",
        "The repository for --push_to_hub, which holds one run. By default it is yours, and named as --output_dir is.",
        needs="push_to_hub",
    )
    hub_private_repo: bool | None = free(
        None,
        "Whether --push_to_hub needs a private repository. By default it does: only false publishes the model.",
        needs="push_to_hub",
        tag="dangerous",
    )

    # The best model
    load_best_model_at_end: bool = recipe(
        False, "Export the weights that had the best evaluation, instead of the last ones.", heading="The best model"
    )
    metric_for_best_model: str = recipe(
        "eval_loss",
        "The figure that says which evaluation is best. With a --reward it is eval_reward unless given.",
        needs="load_best_model_at_end early_stopping_patience",
    )
    greater_is_better: bool | None = recipe(
        None,
        "Whether a higher figure is a better one. By default it is, unless the figure is a loss or the perplexity.",
        needs="load_best_model_at_end early_stopping_patience",
    )
    early_stopping_patience: int = recipe(
        0, "Stop after this many evaluations in a row that are no better. With 0, the run never stops early."
    )

    # Sampling
    prompt_file: str = free(
        "",
        "Sample replies to the prompts in this file, which has one on each line, or rows as --data has them.",
        heading="Sampling",
    )
    prompt_every: int = free(
        0,
        "During training, sample after this many steps. With 0, samples are taken only at the start and the end.",
        needs="prompt_file prompt",
    )
    prompt: tuple[str, ...] = free(
        (), "Prompts for generate.py to reply to. By default it reads them from the terminal."
    )
    output_file: str = free("", "Have generate.py also write each prompt and its reply to this file, as JSON Lines.")
    chat: bool = free(False, "Put each plain prompt through the chat template, as a user's message.")
    system: str = free("", "A system message to put before each prompt under --chat.", needs="chat prompt_file")
    temperature: float = free(
        0.0, "The temperature of sampling, where 0 is greedy. With grpo or --num_generations_eval it is 1 unless given."
    )
    prompt_tokens: int = free(64, "The most tokens in a sampled reply.", aliases="max_new_tokens", low=1)
    prompt_samples: int = free(1, "How many replies to sample for each prompt.", low=1, needs="temperature")
    top_k: int = free(
        0, "Sample only among this many of the likeliest tokens. With 0 there is no such limit.", needs="temperature"
    )
    top_p: float = free(
        1.0,
        "Sample only among the likeliest tokens that together have this much probability.",
        low=1e-9,
        high=1,
        needs="temperature",
    )
    repetition_penalty: float = free(
        1.0, "Make tokens that have appeared already less likely, if this is above 1.", low=1e-9
    )

    # Inspecting
    show: int = free(
        1, "How many examples of each source the report prints, with their targets marked.", heading="Inspecting"
    )
    dump: str = free("", "Write each sequence's ids and labels to this file, as JSON Lines.")
    dump_split: str = free(
        "train",
        "Whether --dump writes the training rows, the held-out rows, or both.",
        choices="train eval all",
        needs="dump",
    )
    download: bool = free(False, "Have data.py fetch the model's weights too, for a node that has no network.")

    @classmethod
    def table(cls) -> dict[str, Option]:
        """Return each option's declaration by its name. A subclass's own options come last."""
        types = get_type_hints(cls)
        table = {}
        heading = ""
        for one in fields(cls):
            heading = one.metadata.get("heading", heading)
            table[one.name] = Option(one.name, types[one.name], one.default, **one.metadata)._replace(heading=heading)
        return table

    @classmethod
    def tagged(cls, tag: str) -> set[str]:
        return {name for name, option in cls.table().items() if option.tag == tag}

    @classmethod
    def listed_under(cls, heading: str) -> set[str]:
        return {name for name, option in cls.table().items() if option.heading == heading}

    @property
    def seed_of_data(self) -> int:
        return self.seed if self.data_seed is None else self.data_seed

    @property
    def has_episodes(self) -> bool:
        return bool(self.episode or self.tools or self.environment_factory)

    def is_set(self, name: str) -> bool:
        """Return whether an option differs from its default."""
        return getattr(self, name) != getattr(type(self), name)

    def mistakes(self) -> Iterator[str]:
        """Yield a message for each value that is out of range, and for each clash. A subclass may add its own."""
        for name, option in self.table().items():
            value = getattr(self, name)
            if type(value) in (int, float) and not (math.isfinite(value) and option.low <= value <= option.high):
                top = f" and at most {option.high:g}" if option.high < math.inf else ""
                yield f"--{name} must be at least {option.low:g}{top}, not {value:g}."

            choices = option.choices.split()
            for item in value if isinstance(value, tuple) else [value]:
                if choices and item not in (None, *choices):
                    yield f"--{name} takes one of {', '.join(choices)}, not '{item}'."

        if self.val_size and self.eval_data:
            yield "Give only one of --eval_data and --val_size."
        if self.val_size and self.dataset_name and self.is_set("dataset_test_split"):
            yield "Give only one of --dataset_test_split and --val_size."
        if not self.beta and self.objective not in DEFAULTS_UNDER:
            yield "--beta must be above 0, except under --objective grpo."
        if self.instruction_template and not self.response_template:
            yield "--instruction_template needs --response_template."
        if self.decay_steps > 1 and self.decay_steps % 1:
            yield f"--decay_steps takes a whole number of steps, or a fraction below 1, not {self.decay_steps:g}."
        if self.lora_rank and self.from_scratch:
            yield "LoRA adapts trained weights. Leave out --lora_rank or --from_scratch."
        for text in self.keep_checkpoints:
            if not re.fullmatch(r"[1-9][0-9]*", text):
                yield f"--keep_checkpoints takes step numbers, such as 500 1000, not '{text}'."
        try:
            "a".encode(self.encoding)
        except LookupError:
            yield f"--encoding {self.encoding} is unknown. Give one such as cp1252 or utf-16."
        try:
            template_kwargs(self)
        except UserError as error:
            yield str(error)


def template_kwargs(options: Options) -> dict[str, Any]:
    """Return the variables that --chat_template_kwargs sets."""
    text = options.chat_template_kwargs.strip() or "{}"
    try:
        variables = {**json.loads(text)}
    except (ValueError, TypeError, RecursionError):
        raise UserError(f"--chat_template_kwargs takes a JSON object, not {text!r:.60}.") from None
    if variables.keys() & {"messages", "add_generation_prompt"}:
        raise UserError("--chat_template_kwargs cannot set messages or add_generation_prompt, which vary by turn.")
    return with_booleans(variables)


def cache_folder(options: Options) -> Path:
    users_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(options.cache_dir or users_cache / "plaintune").expanduser()
