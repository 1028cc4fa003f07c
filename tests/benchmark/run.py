"""Paddle's own passes, meshpass and the floor, side by side. Needs the `test` extra, and an idle Linux machine.

python tests/benchmark/run.py [--models FOLDER] [--rounds N]

Prints the table of docs/performance.md, and exits with 1 if a target is missed.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
MESHPASS = Path(sys.executable).with_name("meshpass")
DEPTHS = (48, 480, 48)
PIPELINE = "-p amp -p recompute -p sharding:stage=2 -p gradient-merge:steps=4"


class Usage(NamedTuple):
    seconds: float  # of CPU, user and system, for the whole process
    megabytes: float

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.megabytes:,.0f} MB"


class Bench:
    def __init__(self, scratch, models):
        self.scratch, self.models = scratch, models
        self.found = defaultdict(list)
        # An installed package has its bytecode compiled, whatever this shell says about writing it.
        self.environment = os.environ | {"PYTHONPYCACHEPREFIX": str(scratch / "pyc"), "PYTHONDONTWRITEBYTECODE": ""}

    def run(self, *command):
        """What the process used, and what it printed."""
        printed, errors = self.scratch / "printed", self.scratch / "errors"
        with printed.open("w") as stdout, errors.open("w") as stderr:
            process = subprocess.Popen(list(map(str, command)), stdout=stdout, stderr=stderr, env=self.environment)
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{errors.read_text()[-2000:]}")
        return Usage(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024), printed.read_text()

    def record(self, key, usage):
        self.found[key].append(usage)
        print(f"{key}: {usage}", file=sys.stderr)

    def time(self, key, *command):
        self.record(key, self.run(*command)[0])

    def mean(self, key):
        return Usage(*map(statistics.mean, zip(*self.found[key])))

    def model(self, layers):
        folder = self.models / f"gpt{layers}"
        if not (folder / "main.pdmodel").exists():
            self.run(sys.executable, HERE / "model.py", layers, folder)
        return folder

    def fresh(self, name):
        shutil.rmtree(self.scratch / name, ignore_errors=True)
        return self.scratch / name

    def apply(self, key, layers, arguments):
        self.time(key, MESHPASS, "apply", self.model(layers), *arguments.split(), "-o", self.fresh(f"job{layers}"))

    def round(self):
        """Everything once, and each short run on both sides of a long one, since a shared machine's speed drifts."""
        pipeline = f"--mesh dp=8 {PIPELINE}"
        self.apply(("the pipeline", 48), 48, pipeline)
        usage, printed = self.run(sys.executable, HERE / "peer.py", 48)
        self.record("peer", usage._replace(seconds=float(printed.split()[-1])))
        for layers in DEPTHS:
            self.apply(("the pipeline", layers), layers, pipeline)
        self.time("floor", sys.executable, HERE / "floor.py", self.model(48), self.fresh("copies"))
        for layers in DEPTHS:
            self.time(("`diff`", layers), MESHPASS, "diff", self.model(layers), self.scratch / f"job{layers}")
        for layers in DEPTHS:
            self.time(("`check`", layers), MESHPASS, "check", self.scratch / f"job{layers}")
        for layers in DEPTHS:
            self.apply(("`tensor-parallel`", layers), layers, "--mesh mp=4 -p tensor-parallel")
        for ranks in (8, 64):
            self.apply(("dp", ranks), 48, f"--mesh dp={ranks} -p strip-callstacks {PIPELINE}")
        for _ in range(7):
            self.time("click", sys.executable, "-c", "import click")
            self.time("help", MESHPASS, "--help")


def rows(mean):
    """(what, the figures, their ratio, the target, whether it is met)"""
    peer, ours, diff = mean("peer"), mean(("the pipeline", 48)), mean(("`diff`", 48))
    faster, smaller = peer.seconds / ours.seconds, ours.megabytes / peer.megabytes
    yield "Paddle's passes, one rank", peer, "", "", True
    yield "The floor, eight copies", mean("floor"), "", "", True
    yield (
        "meshpass, eight ranks",
        ours,
        f"{faster:.0f}x faster, {smaller:.2f}x",
        "30x, 0.5x",
        faster >= 30 and smaller <= 0.5,
    )
    yield (
        "`diff` of that job",
        diff,
        f"{diff.seconds / ours.seconds:.2f}x the rewrite",
        "1x",
        diff.seconds <= ours.seconds,
    )
    for work in ("the pipeline", "`tensor-parallel`", "`diff`", "`check`"):
        yield growth(f"480 layers against 48: {work}", mean((work, 48)), mean((work, 480)), 12, 12)
    yield growth("dp=64 against dp=8, without call stacks", mean(("dp", 8)), mean(("dp", 64)), 3, 1.05)
    usage, click = mean("help").seconds, mean("click").seconds
    figures = f"{usage:.3f} s against {click:.3f} s"
    yield "`--help` against `import click`", figures, f"{usage / click:.1f}x", "2x", usage <= 2 * click


def growth(title, small, large, most_time, most_memory):
    time, memory = large.seconds / small.seconds, large.megabytes / small.megabytes
    met = time <= most_time and memory <= most_memory
    return title, f"{large} against {small}", f"{time:.1f}x, {memory:.2f}x", f"{most_time}x, {most_memory}x", met


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", type=Path, help="keep the exported models here, for the next run")
    parser.add_argument("--rounds", type=int, default=3, help="take the mean of this many")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), arguments.models or Path(scratch))
        warm = bench.fresh("warm")
        bench.run(
            MESHPASS,
            "apply",
            "example:gpt",
            "--mesh",
            "dp=2,mp=2",
            "-p",
            "tensor-parallel",
            *PIPELINE.split(),
            "-o",
            warm,
        )
        for command in (("diff", "example:gpt", warm), ("check", warm)):
            bench.run(MESHPASS, *command)
        for _ in range(arguments.rounds):
            bench.round()
    table = list(rows(bench.mean))
    print("| Measure | CPU time, peak memory | Ratio | Target |\n|---|---|---|---|")
    for *cells, met in table:
        print(f"| {' | '.join(map(str, cells))}{'' if met else ', missed'} |")
    return not all(met for *_, met in table)


if __name__ == "__main__":
    sys.exit(main())
