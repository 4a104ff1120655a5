"""Choosing each reply's next token from its logits, with noise that belongs to the reply and not to its batch.

Shapes: B replies, L their length, V vocabulary.
"""

from hashlib import blake2b
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from support.options import Options

_SHELF = 256  # tokens; see `_draw`
_32_BITS = 2**32 - 1


class Rule(NamedTuple):
    stops: tuple[int, ...]
    vocab: int  # the tokenizer's: spare rows of the head are no tokens
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0


def rule_for(options: Options, stops: list[int], vocab: int) -> Rule:
    return Rule(tuple(stops), vocab, options.temperature, options.top_k, options.top_p, options.repetition_penalty)


def noise_key(*numbers: int) -> int:
    """Hash all that tells one reply from another to 32 bits: the seed, the step, the prompt and the sample."""
    text = " ".join(map(str, numbers))
    return int.from_bytes(blake2b(text.encode(), digest_size=4).digest(), "little")


class Choice(NamedTuple):
    tokens: Tensor  # (B,)
    entropy: Tensor  # (B,) of the model's distribution at the temperature, before any penalty or cut


def choose(logits: Tensor, tokens: Tensor, position: Tensor, noise: Tensor, rule: Rule) -> Choice:
    """`tokens` (B, L) are the sequences so far, up to `position` (B,), and `noise` (B,) has each one's key."""
    logits = logits[:, : rule.vocab].float()
    adjusted = logits
    if rule.repetition_penalty != 1:
        adjusted = _penalised(logits, tokens, position, rule.repetition_penalty)
    if not rule.temperature:
        return Choice(adjusted.argmax(1), torch.zeros_like(logits[:, 0]))

    log_chances = _tempered(logits, rule).log_softmax(1)
    chances = log_chances.exp()
    entropy = -(chances * log_chances).sum(1)
    if adjusted is not logits or rule.top_k or rule.top_p < 1:
        chances = likeliest(_tempered(adjusted, rule), rule.top_k, rule.top_p).softmax(1)
    return Choice(_draw(chances, _scrambled(noise ^ _scrambled(position))), entropy)


def _tempered(logits: Tensor, rule: Rule) -> Tensor:
    return logits if rule.temperature == 1 else logits / rule.temperature


def _penalised(logits: Tensor, tokens: Tensor, position: Tensor, penalty: float) -> Tensor:
    """Lower the logits of the tokens so far. Any other place marks a spare column, which is then cut off."""
    vocab = logits.shape[1]
    places = torch.arange(tokens.shape[1], device=tokens.device)
    ids = torch.where(places <= position[:, None], tokens.clamp(max=vocab), vocab)
    seen = torch.zeros(len(tokens), vocab + 1, dtype=torch.bool, device=tokens.device).scatter(1, ids, True)
    lowered = torch.where(logits > 0, logits / penalty, logits * penalty)
    return torch.where(seen[:, :vocab], lowered, logits)


def likeliest(logits: Tensor, top_k: int, top_p: float) -> Tensor:
    """Set the logits outside top-k and top-p to minus infinity. A tie with the last one that is kept is kept too."""
    if not top_k and top_p == 1:
        return logits
    vocab = logits.shape[1]
    best = logits.topk(min(top_k or vocab, vocab)).values  # the likeliest first
    if top_p < 1:
        chances = best.softmax(1)
        likelier = chances.cumsum(1) - chances
        best = best.masked_fill(likelier >= top_p, torch.inf)
    least = best.amin(1, keepdim=True)
    return logits.masked_fill(logits < least, -torch.inf)


def _draw(chances: Tensor, keys: Tensor) -> Tensor:
    """A race needs a random number for each runner. So shelves of tokens race first, and then the winner's tokens."""
    count, vocab = chances.shape
    shelves = F.pad(chances, (0, -vocab % _SHELF)).view(count, -1, _SHELF)
    shelf = _race(shelves.sum(2), keys)
    rows = torch.arange(count, device=chances.device)
    return shelf * _SHELF + _race(shelves[rows, shelf], _scrambled(keys))


def _race(chances: Tensor, keys: Tensor) -> Tensor:
    """The Gumbel-max trick: a runner's time is an exponential draw over its chance, and it wins with just that chance.

    Rounding changes the winner only in a near tie. With the chances laid end to end, it would shift all the rare ones.
    """
    runners = torch.arange(chances.shape[1], device=chances.device)
    bits = _scrambled(keys[:, None] ^ _scrambled(runners + 1))
    uniform = ((bits >> 9) + 0.5) / 2**23  # fp32 holds these exactly, so none is 0 or 1
    return (chances / -uniform.log()).argmax(1)


def _scrambled(x: Tensor) -> Tensor:
    """Hash 32 bits to 32 bits. torch's generators cannot give each row a stream of its own."""
    for _ in range(2):
        x = ((x ^ (x >> 16)) * 0x45D9F3B) & _32_BITS  # the product fits in an int64
    return x ^ (x >> 16)
