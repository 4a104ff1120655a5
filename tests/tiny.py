"""Tiny random models, small data files, and a quick way to run the scripts on any number of ranks."""

import json
import multiprocessing
import os
import random
import socket
import sys
import tempfile
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the public files in ../shared/data are absent")
EOS, VOCAB = 256, 257  # a token for each byte, and <|endoftext|>
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
WORDS = "red green blue stone river cloud seven north quiet paper".split()  # noqa: SIM905

# Ranks are forked from a process that has imported torch and the product already, which saves seconds a run.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor", "pytest", "train"])


def skip_unless_served(model):
    """A mirror of the hub may lack a model. The hub's own client is asked, so that no fault of ours becomes a skip."""
    from huggingface_hub import errors, snapshot_download

    if model.endswith("gpt2"):  # these never skip, so that some real model is always tested
        return
    try:
        snapshot_download(model, allow_patterns="config.json")
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        refusal = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
        if isinstance(refusal, errors.HfHubHTTPError) and refusal.response.status_code in (403, 404):
            pytest.skip(f"the hub answers {refusal.response.status_code} for {model}")
        raise


def write_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>"])
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 12,
}
_YARN = {"rope_type": "yarn", "rope_theta": 5e5, "factor": 32.0, "original_max_position_embeddings": 8}
_TWO_KINDS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
# What each family's tiny model has of its own, so that all that is particular to it has an effect.
TRAITS = {
    "olmo3": _TWO_KINDS | {"rope_scaling": _YARN},
    "smollm3": {"no_rope_layer_interval": 2},
    "ministral3": {"head_dim": 16, "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.3}},
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 40, "intermediate_size": None},
    "qwen3_moe": _EXPERTS | {"norm_topk_prob": True},
    "mixtral": {"num_local_experts": 3},
    "gemma4_text": _TWO_KINDS | {
        "hidden_size_per_layer_input": 0, "global_head_dim": 32, "num_global_key_value_heads": 1,
        "attention_k_eq_v": True, "final_logit_softcapping": 4.0, "use_bidirectional_attention": "vision",
        "pad_token_id": 255,
    },
    "gpt_oss": {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 16, "sliding_window": 5,
                "swiglu_limit": 1.0},
}  # fmt: skip
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 24}

_EYES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
_QWEN_EYES = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32,
              "patch_size": 4, "num_position_embeddings": 16}  # fmt: skip
# For each wrapper, its language model and the rest of its config.
WRAPPED = {
    "gemma3": ("gemma3_text", {"vision_config": _EYES | {"image_size": 16}, "mm_tokens_per_image": 4}),
    "mistral3": ("ministral3", {"vision_config": _EYES | {"head_dim": 8}, "tie_word_embeddings": False}),
    "qwen3_5": ("qwen3_5_text", {"vision_config": _QWEN_EYES}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"vision_config": _QWEN_EYES}),
    "gemma4": ("gemma4_text", {"vision_config": _EYES | {"num_key_value_heads": 2, "head_dim": 8,
                                                         "position_embedding_size": 16}}),
}  # fmt: skip


def sizes_of(family):
    sizes = SMALL | {"vocab_size": VOCAB, "bos_token_id": EOS, "eos_token_id": EOS, "pad_token_id": None}
    if family in ("gpt2", "gptj"):
        sizes |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        sizes |= {"rotary_dim": 4} if family == "gptj" else {}
    else:
        sizes |= {"intermediate_size": 48} | ({} if family == "gpt_neox" else {"num_key_value_heads": 2})
        sizes |= {"head_dim": 16} if family.startswith(("gemma", "glm", "qwen3")) else {}
    return sizes | deepcopy(TRAITS.get(family, {}))


def their_class(model_type):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if model_type in WRAPPED else AutoModelForCausalLM


def make_model(folder, family="llama", dtype=torch.float32, **settings):
    """Every weight is far from its default, so that a norm or a bias that is left out changes the logits."""
    from transformers import AutoConfig

    if family in WRAPPED:
        inner, outer = deepcopy(WRAPPED[family])
        inner = settings.get("model_type", inner)
        config = AutoConfig.for_model(family, text_config=sizes_of(inner) | {"model_type": inner} | settings, **outer)
    else:
        config = AutoConfig.for_model(family, **sizes_of(family) | settings)
    torch.manual_seed(0)
    model = their_class(family).from_config(config)
    scalars = [buffer for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    with torch.no_grad():
        for parameter in [*model.parameters(), *scalars]:
            parameter.add_(torch.randn_like(parameter) * (0.3 if parameter.ndim == 1 else 0.15))
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # as it starts, a delta net forgets all within a few tokens
                parameter.copy_(torch.linspace(-6, 1, len(parameter)))
    model.to(dtype).save_pretrained(folder)
    write_tokenizer(Path(folder))
    return Path(folder)


def oracle(folder, **settings):
    config = Path(folder) / "config.json"
    kind = json.loads(config.read_text())["model_type"] if config.exists() else ""
    plain = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    model = their_class(kind).from_pretrained(folder, **plain, **settings)
    # The weights are mapped from the file. On some CPUs a matmul's last bit depends on how they are aligned there.
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return model


def reply_logits(folder, row):
    from transformers import AutoTokenizer

    tok = AutoTokenizer.from_pretrained(folder)
    ids, start = torch.tensor([*tok.encode(row["prompt"] + row["completion"]), EOS]), len(row["prompt"])
    return oracle(folder)(ids[None]).logits[0, start - 1 : -1].detach(), ids[start:]


def reply_log_prob(folder, row):
    logits, ids = reply_logits(folder, row)
    return -torch.nn.functional.cross_entropy(logits, ids, reduction="sum").item()


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def make_rows(count, pairs=False, seed=0):
    """Of very different lengths. Two prompts in three share a long start."""
    rng, rows = random.Random(seed), []

    def words(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    for index in range(count):
        prompt = ("Answer in plain words. " if index % 3 else "") + f"{index} {words(4)}?"
        replies = (
            {"chosen": f" yes {words(6)}", "rejected": f" no {words(9)}"} if pairs else {"completion": f" {words(9)}"}
        )
        rows.append({"prompt": prompt} | replies)
    return rows


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def logged(folder, key="loss"):
    return [line[key] for line in read_lines(Path(folder) / "metrics.jsonl") if key in line]


def weights_in(folder, pattern="*model*.safetensors"):
    tensors = {name: value for path in sorted(Path(folder).glob(pattern)) for name, value in load_file(path).items()}
    assert tensors, f"{folder} has no weights"
    return tensors


@dataclass
class Result:
    statuses: list  # one for each rank
    output: str  # of all ranks, standard error included


WATCHERS = []  # in a rank's process: each is called with the run and the step's number, from 1, as that step begins
MAIN = None  # in a rank's process: what to launch in place of train.main
CUSTOMIZERS = []  # in a rank's process: each is given the run, and may fill its seams


def customize(run):
    for change in CUSTOMIZERS:
        change(run)

    def watched_steps(run, first, steps=run.steps):
        for number, step in enumerate(steps(run, first), first + 1):
            for watcher in WATCHERS:
                watcher(run, number)
            yield step

    run.steps = watched_steps


def one_rank(script, arguments, environment, output, before):
    os.environ.clear()
    os.environ.update(environment)
    with open(output, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    torch.set_num_threads(1)
    sys.modules["matplotlib"] = None  # a plot for each run would double the tests' time
    sys.argv = [script, *arguments]
    # A rank imports the module that `before` is in. Importing an oracle would take each rank five seconds.
    assert "transformers" not in sys.modules, "import it inside the tests that use it"
    if before:
        before()
    main = import_module(script).main
    if script == "train":
        main = partial(MAIN or main, customize=customize)
    import_module("support.ranks").launch(main)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def flags(options):
    """Of a dict, where a list stands for several values."""
    pairs = [(f"--{name}", *(value if isinstance(value, list) else [value])) for name, value in options.items()]
    return [str(part) for pair in pairs for part in pair]


def start(script, options, output, ranks=0, before=None):
    """The processes of `python SCRIPT.py`, or with `ranks` of torchrun. Each first calls `before`, if given."""
    group = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    settings = [group | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(ranks)] or [{}]
    environments = [dict(os.environ) | {name: str(value) for name, value in one.items()} for one in settings]
    processes = [FORKS.Process(target=one_rank, args=(script, flags(options), e, output, before)) for e in environments]
    for process in processes:
        process.start()
    return processes


def run(script, *, ranks=0, before=None, status=0, **options):
    """Run a script to its end, and check that every rank exits with `status`, unless that is None."""
    with tempfile.NamedTemporaryFile("r") as output:
        processes = start(script, {"device": "cpu", "precision": "fp32"} | options, output.name, ranks, before)
        try:
            for process in processes:
                process.join(400)
            result = Result([process.exitcode for process in processes], output.read())
        finally:
            for process in processes:
                process.kill()
    assert status is None or set(result.statuses) == {status}, f"{result.statuses}\n{result.output}"
    assert status is None or "Traceback" not in result.output, result.output
    return result


train = partial(run, "train")


def loaded(model, device="cpu", **options):
    """Our decoder with its weights, in this process; its blueprint; and the options."""
    import model_utils
    from support import hardware, hub
    from support.command_line import parse
    from support.models import model_files
    from support.rows import tokenizer

    device, parsed = hardware.settle(parse(flags({"model": model, "device": device, "precision": "fp32"} | options)))
    origin = hub.locate(parsed, weights=True)
    parsed = hub.options_for(parsed, origin)
    blueprint = model_files.make_blueprint(origin, tokenizer.load(origin.tokenizer, origin.config, parsed), parsed, [])
    decoder = model_utils.build(blueprint, parsed, device)
    model_utils.distribute(decoder, parsed, device)
    model_utils.load(decoder, blueprint, parsed.seed)
    return decoder, blueprint, parsed


def logits_of(decoder, sequences):
    """For each sequence, from one packed row with its prefixes shared."""
    import numpy as np

    import masks

    forest = masks.lay_out([np.array(ids) for ids in sequences])
    inputs = map(torch.from_numpy, (forest.tokens, forest.position, np.concatenate(forest.paths)))
    logits = decoder(*inputs, masks.portable(forest, torch.device("cpu")), lambda head, hidden: head(hidden))
    return logits.split([len(ids) for ids in sequences])


def import_from(folder):
    """Forget the product, and the packages that `folder` has too. They are imported anew, from there first."""
    names = {path.stem for path in [*folder.iterdir(), *ROOT.glob("*.py")]} | {"support", "extras", "layers"}
    for name in [name for name in sys.modules if name.split(".")[0] in names]:
        del sys.modules[name]
    sys.path.insert(0, str(folder))


def encodings(folders, rows, added, exports):
    """The version of `tokenizers`, and what each folder's tokenizer makes of each (row, options). Each is exported."""
    import tokenizers

    from support.options import Options
    from support.rows import encoding, shapes, tokenizer
    from support.rows.readers import Row

    found = []
    for number, folder in enumerate(folders):
        tok = tokenizer.load(folder, {}, Options(add_special_tokens=added))
        (exports / str(number)).mkdir(parents=True)
        tok.save(exports / str(number))
        if not tok.template:
            tok.use_chatml()
        found.append([])
        for row, settings in rows:
            settings = dict(settings)
            takes = settings.pop("takes", None)
            options = Options(max_seq_length=9999, **settings)
            shape = shapes.find_shape(row, options, takes)
            [result] = encoding.encode([Row("", 1, row)], shape, tok, options)
            found[-1].append([(s.ids.tolist(), s.weights.tolist(), tok.decode(s.ids)) for s in result.sequences])
    return tokenizers.__version__, found


def save_again(folders):
    from tokenizers import Tokenizer

    for folder in folders:
        Tokenizer.from_file(str(folder / "tokenizer.json")).save(str(folder / "tokenizer.json"))
