"""The blocks that are not plain attention and an MLP. A layer names its mixer and its feed-forward, from these tables.

A mixer is a `Block` with a `mix` of its own, and a feed-forward is one with its own `mlp`. So any two go together.
"""

from functools import cache

from layers import attentions, delta_net, experts, sinks
from model import Block

MIXERS: dict[str, type[Block]] = {
    "attention": Block,
    "gated_attention": attentions.GatedAttention,
    "normed_values": attentions.NormedValues,
    "sharpening_attention": attentions.SharpeningAttention,
    "sinks": sinks.AttentionWithSinks,
    "delta_net": delta_net.DeltaNet,
}
FEED_FORWARDS: dict[str, type[Block]] = {
    "mlp": Block,
    "experts": experts.Experts,
    "shared_expert": experts.WithSharedExpert,
    "experts_beside_mlp": experts.BesideMlp,
    "clamped_experts": experts.ClampedExperts,
}


@cache  # blocks of one class share their compiled code
def class_of(mixer: str, feed_forward: str) -> type[Block]:
    """Return the class that inherits from both."""
    parents = [parent for parent in (MIXERS[mixer], FEED_FORWARDS[feed_forward]) if parent is not Block]
    name = "And".join(parent.__name__ for parent in parents)
    return type(name, tuple(parents), {})
