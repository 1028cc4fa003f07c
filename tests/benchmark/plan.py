"""Time `meshpass plan` on a program of your choice, and hold its recipe to the planned figures. Needs Linux.

python tests/benchmark/plan.py PROGRAM [--cluster 64xA100-40GB] [--global-batch 512]

Exits with 1 if it takes over 60 CPU seconds, or if the recipe's job fails `check` or has other figures.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from run import MESHPASS, Bench

MOST_SECONDS = 60


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program")
    parser.add_argument("--cluster", default="64xA100-40GB")
    parser.add_argument("--global-batch", default="512")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench, recipe, job = Bench(Path(scratch)), Path(scratch, "plan.toml"), Path(scratch, "job")
        common = arguments.program, "--cluster", arguments.cluster, "--format", "json"
        bench.run(MESHPASS, "stats", "example:mlp")  # compiles the bytecode
        usage, printed = bench.run(MESHPASS, "plan", *common, "--global-batch", arguments.global_batch, "-o", recipe)
        best = json.loads(printed)["plans"][0]
        print(f"plan: {usage}\n{json.dumps(best)}", flush=True)
        _, printed = bench.run(MESHPASS, "apply", *common, "--recipe", recipe, "--stat", "-o", job)
        bench.run(MESHPASS, "check", job)
    after = json.loads(printed)["costs"]["after"]
    agrees = all(after[key] == best[key] for key in ("mesh", "peak_bytes", "step_seconds"))
    print(f"the recipe's job passes check, with {'the planned' if agrees else 'other'} figures")
    return not agrees or usage.seconds > MOST_SECONDS


if __name__ == "__main__":
    sys.exit(main())
