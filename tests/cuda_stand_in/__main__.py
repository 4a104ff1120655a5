"""Run a script on the stand-in, from the project's root. It ends by listing where the host waited for the card.

python -m tests.cuda_stand_in T4 train.py ...
torchrun --nproc_per_node 8 -m tests.cuda_stand_in H100 train.py ...
"""

import os
import runpy
import sys

from . import CARDS, install, obstacle, state

if len(sys.argv) < 3 or sys.argv[1] not in CARDS:
    sys.exit(f"{__doc__}\nThe cards are {', '.join(CARDS)}.")
if obstacle():
    sys.exit(f"error: {obstacle()}")

install(sys.argv[1])
del sys.argv[:2]
sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
try:
    runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")
finally:
    if os.environ.get("RANK", "0") == "0":
        for place, count in state.waits.most_common():
            print(f"The host waited {count:,} times at {place}", file=sys.stderr)
