import math
from typing import Any


def size(carried: dict[str, Any]) -> int:  # SHIM: use blueprint.carried_bytes, and delete this file
    return sum(math.prod(one.shape) * one.read(0, 0).itemsize for one in carried.values())
