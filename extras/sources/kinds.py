"""Check and describe the sources of a run that is more than supervised tuning."""

from support import UserError
from support.rows.corpus import Source
from support.rows.shapes import Shape

_NEEDS = {
    "pairs": "a chosen and a rejected reply",
    "labelled": "a reply and its true or false label",
    "prompts": "a prompt",
}


def check(by_name: dict[str, Shape], objective: str | None, takes: str | None) -> None:
    """Check that each source has what the objective needs, and that either all have pairs or none has."""
    for name, shape in by_name.items():
        if takes in _NEEDS and shape.kind not in (takes, "prompts"):
            needs = _NEEDS[takes]
            raise UserError(f"--objective {objective} needs {needs} in each row, but {name} has {shape.name} rows.")

    with_pairs = [name for name in by_name if by_name[name].kind == "pairs"]
    without = [name for name in by_name if by_name[name].kind not in ("pairs", "prompts")]
    if without and with_pairs:
        advice = "Train on them apart, or give --objective sft to use only the chosen replies."
        raise UserError(f"{with_pairs[0]} has preference pairs and {without[0]} has not. {advice}")


def describe_labels(source: Source) -> list[str]:
    false = int(source.prepared.arrays.sequences["side"][source.column("first")].sum())
    lines = [f"  labels: {len(source.kept) - false:,} true, {false:,} false"]
    if false in (0, len(source.kept)):
        lines.append("  note: all its labels are alike, and KTO learns from the difference between the two")
    return lines
