"""Experts in files. In memory a layer's experts are two stacked tensors: all their gates and ups, and all their downs.

Some checkpoints store each expert's matrices apart. The stacks' adapters are held as peft stores them since 0.19.1:
with E experts and the rank R, A is (E * R, inputs) and B is (outputs, R * E).
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from support import UserError, read_json
from support.models import lora_choices
from support.models.families import Config
from support.models.model_files import Blueprint
from support.models.tensor_names import is_carried, is_stack, our_name, peft_name
from support.models.weights import Index, Stored, Tensors
from support.options import Options


@dataclass(frozen=True)
class Apart(Stored):
    """A stack whose matrices are each a tensor of their own."""

    experts: tuple[tuple[Stored, ...], ...]  # for each, its gate and its up, or its down

    def read(self, start: int = 0, stop: int | None = None) -> Tensor:
        chosen = self.experts[start:stop]
        stack = self.experts[0][0].read(0, 0).new_empty(len(chosen), *self.shape[1:])
        for matrix, parts in zip(stack, chosen):
            for rows, part in zip(matrix.chunk(len(parts)), parts):
                rows.copy_(part.read())
        return stack


@dataclass(frozen=True)
class Sparse:
    """A family's layers that have experts. The core calls these methods through `config.sparse`."""

    feed_forward: str  # its class in blocks.py
    names: dict[str, str]  # over the family's own
    apart: str = ""  # what checkpoints that store each expert by itself call its gate, its up and its down
    transposed: bool = False  # an expert's matrices are stored (inputs, outputs)

    @property
    def parts(self) -> dict[str, list[str]]:
        """Map the last part of a stack's key to the names of each expert's own matrices."""
        names = self.apart.split()
        return {"gate_up_proj": names[:2], "down_proj": names[2:]} if names else {}

    def joined(self, found: Index, config: Config) -> Index:
        """Return a folder's tensors, with one key for each stack and for each factor of a stack's adapter."""
        counts: dict[str, int] = {}
        for key in found:
            match = re.fullmatch(r"(.*\.experts)\.(\d+)\.\w+\.weight", key)
            if match:
                counts[match[1]] = max(counts.get(match[1], 0), int(match[2]) + 1)

        whole = _with_adapters_named(found, config)
        for path, count in counts.items():
            for stack, parts in self.parts.items():
                keys = [[f"{path}.{expert}.{part}.weight" for part in parts] for expert in range(count)]
                whole[f"{path}.{stack}"] = _taken_from(whole, keys, f"{path}.{stack}")
        return whole

    def split(self, blueprint: Blueprint, key: str, tensor: Tensor) -> Tensors:
        """Lay a stack out as the source had it, or from scratch as transformers would. Leave other tensors alone."""
        path, _, leaf = key.rpartition(".")
        name = our_name(blueprint.config, key)
        was_whole = name in blueprint.stored and not isinstance(blueprint.stored[name], Apart)
        if not self.apart or not is_stack(name) or was_whole or is_carried(blueprint.config, key):
            return {key: tensor}

        parts = self.parts[leaf]
        apart = {}
        for expert, matrix in enumerate(tensor):
            for part, rows in zip(parts, matrix.chunk(len(parts))):
                apart[f"{path}.{expert}.{part}.weight"] = rows
        return apart

    def adapted(self, config: Config, options: Options, in_adapter: Collection[str] | None) -> list[str]:
        """Return the stacks that get LoRA: those of the starting adapter, or else of --target_parameters."""
        chosen = stacks = lora_choices.all_stacks(config)
        if stacks and options.target_parameters != ("experts",):
            chosen = lora_choices.matching(config, stacks, options.target_parameters, "--target_parameters")
        if in_adapter is not None:
            own = [name for name in stacks if f"{name}.lora_A" in in_adapter]
            if options.target_parameters and chosen != own:
                raise UserError("The adapter has targets of its own, which cannot change. Drop --target_parameters.")
            chosen = own
        if chosen and options.lora_dropout:
            raise UserError("peft loads no adapter that has both dropout and adapted experts. Give --lora_dropout 0.")
        return chosen

    def merged(self, stack: Tensor, lora_a: Tensor, lora_b: Tensor, scale: float) -> Tensor:
        a, b = factors(lora_a, lora_b, len(stack))
        left, right = (a.mT, b.mT) if self.transposed else (b, a)
        return stack.to(torch.float32, copy=True).baddbmm_(left, right, alpha=scale)

    def adapter_path(self, blueprint: Blueprint, module: str) -> str:
        """peft wraps the module that holds both stacks, once for each. So with two, the first is a level deeper."""
        path = peft_name(blueprint.config, module).rpartition(".")[0]
        is_inner = module.endswith("experts_up") and module.replace("experts_up", "experts_down") in blueprint.adapted
        return f"{path}.base_layer" if is_inner else path

    def notes(self, blueprint: Blueprint, options: Options) -> Iterator[str]:
        stacks = lora_choices.all_stacks(blueprint.config)
        text = blueprint.origin.text_config
        asking = [f"{key} {text[key]}" for key in ("output_router_logits", "router_aux_loss_coef") if text.get(key)]
        if stacks and asking:
            reason = "There is no balancing loss, as it would depend on the micro-batch; expert_imbalance is logged"
            yield f"not applied: the config's {', '.join(asking)}. {reason}"
        if stacks and options.lora_rank and set(stacks).isdisjoint(blueprint.adapted):
            yield "the experts are frozen; --target_parameters experts adapts them too"


def factors(lora_a: Tensor, lora_b: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return each expert's own factors: (E, R, inputs) and (E, outputs, R)."""
    return lora_a.unflatten(0, (count, -1)), lora_b.unflatten(1, (-1, count)).permute(2, 0, 1)


def _taken_from(found: Index, keys: list[list[str]], whole_key: str) -> Apart:
    for key in (key for own in keys for key in own):
        if key not in found:
            raise UserError(f"The weights lack {key}, though they have that layer's other experts.")
        if found[key].shape != found[keys[0][0]].shape or len(found[key].shape) != 2:
            raise UserError(f"{key} in {found[key].path} has the shape {found[key].shape}, unlike the other experts.")

    experts = tuple(tuple(found.pop(key) for key in own) for own in keys)
    first = experts[0][0]
    outputs, inputs = first.shape
    return Apart(first.path, whole_key, (len(keys), len(keys[0]) * outputs, inputs), experts)


# Adapters of other versions of peft


@dataclass(frozen=True)
class Transposed(Stored):
    """A factor of an adapter in which A spans an expert's outputs. Our A is its B, and our B its A, each transposed."""

    count: int  # of the experts
    is_a: bool

    def read(self, start: int = 0, stop: int | None = None) -> Tensor:
        stored = super().read()
        if self.is_a:
            by_expert = stored.unflatten(1, (-1, self.count))  # (inputs, R, E)
        else:
            by_expert = stored.unflatten(0, (self.count, -1))  # (E, R, outputs)
        return by_expert.permute(2, 1, 0).reshape(self.shape)[start:stop]


def _with_adapters_named(found: Index, config: Config) -> Index:
    """Put the stack's name in each key of an adapter. peft leaves it out, and only the shapes tell."""
    sizes = next((experts for layer in config.layers if (experts := config.at(layer).experts)), None)
    spans = {}  # for each adapted stack: the sizes that its A and its B have beside the rank
    for key, a in found.items():
        match = re.fullmatch(r"(.*\.experts(\.base_layer)?)\.lora_A\.weight", key)
        if match and (b := found.get(f"{match[1]}.lora_B.weight")):
            spans[match[1]] = (a.shape[-1], b.shape[0])
    named = dict(found)
    if not sizes or not spans:
        return named

    # A matrix that is not square shows the layout, which is the same throughout an adapter.
    up = (config.width, 2 * sizes.width)  # inputs and outputs
    down = (sizes.width, config.width)
    oblong = [span for span in spans.values() if span[0] != span[1]]
    folder = next(iter(found.values())).path.parent
    is_transposed = oblong[0][::-1] in (up, down) if oblong else _is_transposed_by_version(folder, config)

    for path, span in spans.items():
        a = named.pop(f"{path}.lora_A.weight")
        b = named.pop(f"{path}.lora_B.weight")
        if is_transposed:
            our_a = Transposed(b.path, b.key, b.shape[::-1], sizes.count, is_a=True)
            our_b = Transposed(a.path, a.key, a.shape[::-1], sizes.count, is_a=False)
            a, b = our_a, our_b
        stack = "gate_up_proj" if up in (span, span[::-1]) else "down_proj"
        named[f"{path.removesuffix('.base_layer')}.{stack}.lora_A"] = a
        named[f"{path.removesuffix('.base_layer')}.{stack}.lora_B"] = b
    return named


def _is_transposed_by_version(adapter: Path, config: Config) -> bool:
    """Before 0.19.1, peft took every stack for (E, inputs, outputs), which only gpt-oss's are.

    0.19.0 turned gpt-oss's round too, under some versions of transformers. Before 0.18 it wrote no version.
    """
    settings = read_json(adapter / "adapter_config.json")
    if "peft_version" not in settings and "init_lora_weights" not in settings:  # peft always writes the second
        return False

    version = str(settings.get("peft_version") or "unknown")
    release = tuple(map(int, re.findall(r"\d+", version)[:3]))
    is_released = re.fullmatch(r"\d+\.\d+\.\d+", version)
    if release > (0, 19, 1) or version == "0.19.1":
        return False
    if config.sparse.transposed and (not release or release <= (0, 18, 1)):
        return False
    if not config.sparse.transposed and is_released:
        return True
    problem = f"The experts' matrices that {adapter} adapts are square, and its peft_version ({version})"
    advice = "Merge it with the peft that trained it, and start from the merged model."
    raise UserError(f"{problem} does not tell which way round it holds their factors. {advice}")
