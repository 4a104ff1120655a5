"""plaintune train|data|generate|export|report [options]

  train     fine-tune a model; with neither --model nor --data, run the demo
  data      prepare and inspect the data, without loading weights
  generate  sample from a model or an adapter
  export    turn a checkpoint or an adapter into a whole model
  report    draw and compare the curves of runs

Each takes --help. On several devices: torchrun --nproc_per_node 8 -m plaintune train [options]
"""

import runpy
import sys
from pathlib import Path


def main() -> None:
    command = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if command in ("--help", "-h"):
        return print(f"usage: {__doc__}", end="")
    if command not in ("train", "data", "generate", "export", "report"):
        advice = "Start with train, data, generate, export or report"
        print(f"error: '{command}' is not a command. {advice}.", file=sys.stderr)
        sys.exit(2)
    # Our folder takes the place of the one that Python put first, which may hold the user's own data.py.
    sys.path[: 0 if sys.flags.safe_path else 1] = [str(Path(__file__).parent)]
    runpy.run_module(command, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
