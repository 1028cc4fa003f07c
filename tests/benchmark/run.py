"""Paddle's own passes, meshpass and the floor, side by side. Needs the `test` extra, and an idle Linux machine.

python tests/benchmark/run.py [--models FOLDER] [--rounds N] [--large PROGRAM] [--only GROUP]

Prints the table of docs/performance.md, and exits with 1 if a target is missed.
PROGRAM is the training program of a 7B model.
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
PIPELINE = "-p amp -p recompute -p sharding:stage=2 -p gradient-merge:steps=4"


class Usage(NamedTuple):
    seconds: float  # of CPU, user and system, for the whole process
    megabytes: float

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.megabytes:,.0f} MB"


class Bench:
    def __init__(self, scratch, models=None, large=None):
        self.scratch, self.models, self.large = scratch, models, large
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

    def apply(self, key, program, arguments):
        """Returns the job's folder, which the next call replaces."""
        self.time(key, MESHPASS, "apply", program, *arguments.split(), "-o", job := self.fresh("job"))
        return job


def against_paddle(bench):
    """A short run stands on both sides of a long one, since a shared machine's speed drifts."""
    bench.apply("ours", bench.model(48), f"--mesh dp=8 {PIPELINE}")
    usage, printed = bench.run(sys.executable, HERE / "peer.py", 48)
    bench.record("peer", usage._replace(seconds=float(printed.split()[-1])))
    job = bench.apply("ours", bench.model(48), f"--mesh dp=8 {PIPELINE}")
    bench.time("floor", sys.executable, HERE / "floor.py", bench.model(48), bench.fresh("copies"))
    bench.time("diff", MESHPASS, "diff", bench.model(48), job)
    for _ in range(7):
        bench.time("click", sys.executable, "-c", "import click")
        bench.time("help", MESHPASS, "--help")

    peer, ours = bench.mean("peer"), bench.mean("ours")
    faster, smaller = peer.seconds / ours.seconds, ours.megabytes / peer.megabytes
    met = faster >= 40 and smaller <= 0.5
    return [
        ("Paddle's passes, one rank", peer, "", "", True),
        ("The floor, eight copies", bench.mean("floor"), "", "", True),
        ("meshpass, eight ranks", ours, f"{faster:.0f}x faster, {smaller:.2f}x", "40x, 0.5x", met),
        growth("`diff` of that job against the rewrite", ours, bench.mean("diff"), 1),
        growth("`--help` against `import click`", bench.mean("click"), bench.mean("help"), 2),
    ]


def by_layers(bench):
    for layers in (48, 480, 48):
        model = bench.model(layers)
        job = bench.apply(("the pipeline", layers), model, f"--mesh dp=8 {PIPELINE}")
        bench.time(("`diff`", layers), MESHPASS, "diff", model, job)
        bench.time(("`check`", layers), MESHPASS, "check", job)
        bench.apply(("`tensor-parallel`", layers), model, "--mesh mp=4 -p tensor-parallel")
    return [
        growth(f"480 layers against 48: {work}", bench.mean((work, 48)), bench.mean((work, 480)), 12, 12)
        for work in ("the pipeline", "`tensor-parallel`", "`diff`", "`check`")
    ]


def by_ranks(bench):
    for ranks in (8, 64):
        bench.apply(("dp", ranks), bench.model(48), f"--mesh dp={ranks} -p strip-callstacks {PIPELINE}")
    for ranks in (8, 1024) * 3:
        job = bench.apply(("`apply`", ranks), "example:gpt", f"--mesh dp={ranks} -p data-parallel")
        bench.time(("`check`", "dp", ranks), MESHPASS, "check", job)
    files = {path.stat().st_ino: path.stat().st_blocks * 512 for path in job.rglob("*")}
    size, title = sum(files.values()) / 1e6, "`example:gpt`, dp=1024 against dp=8"
    return [
        growth("dp=64 against dp=8, without call stacks", bench.mean(("dp", 8)), bench.mean(("dp", 64)), 3, 1.05),
        growth(f"{title}: `apply`", bench.mean(("`apply`", 8)), bench.mean(("`apply`", 1024)), 3),
        growth(f"{title}: `check`", bench.mean(("`check`", "dp", 8)), bench.mean(("`check`", "dp", 1024)), 3),
        ("That job of 1,024 ranks on disk", f"{size:.1f} MB", "", "20 MB", size < 20),
    ]


def by_blocks(bench):
    for blocks in (1000, 10_000, 1000):
        if not (program := bench.scratch / f"blocks{blocks}.pdmodel").exists():
            bench.run(sys.executable, HERE / "blocks.py", blocks, program)
        bench.apply(("amp", blocks), program, "-p amp")
    return [
        growth("`amp`, 10,000 blocks against 1,000", bench.mean(("amp", 1000)), bench.mean(("amp", 10_000)), 12, 12)
    ]


def large_model(bench):
    rows = []
    for title, specs in (("ZeRO-3", "-p sharding:stage=3"), ("the pipeline", PIPELINE)):
        job = bench.apply(("large", title), bench.large, f"--mesh dp=64 {specs}")
        bench.time(("large check", title), MESHPASS, "check", job)
        measure = f"7B, dp=64, {title}: `check` against `apply`"
        rows.append(growth(measure, bench.mean(("large", title)), bench.mean(("large check", title)), 3))
    return rows


# Each takes one round of measurements, and gives rows for the means so far: what, figures, ratio, target, and if met.
GROUPS = {"paddle": against_paddle, "layers": by_layers, "ranks": by_ranks, "blocks": by_blocks, "large": large_model}


def growth(title, small, large, most_time, most_memory=None):
    time, memory = large.seconds / small.seconds, large.megabytes / small.megabytes
    if most_memory is None:
        return (
            title,
            f"{large.seconds:.2f} s against {small.seconds:.2f} s",
            f"{time:.1f}x",
            f"{most_time}x",
            time <= most_time,
        )
    met = time <= most_time and memory <= most_memory
    return title, f"{large} against {small}", f"{time:.1f}x, {memory:.2f}x", f"{most_time}x, {most_memory}x", met


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", type=Path, help="keep the exported models here, for the next run")
    parser.add_argument("--rounds", type=int, default=3, help="take the mean of this many")
    parser.add_argument("--large", type=Path, help="the large model. Without it, its rows are left out")
    parser.add_argument("--only", choices=GROUPS, action="append", help="measure this group of rows alone")
    arguments = parser.parse_args()
    if "large" in (arguments.only or ()) and arguments.large is None:
        parser.error("--only large needs --large")
    groups = [GROUPS[name] for name in arguments.only or GROUPS if name != "large" or arguments.large]
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), arguments.models or Path(scratch), arguments.large)
        warm = bench.apply("warming up", "example:gpt", f"--mesh dp=2,mp=2 -p tensor-parallel {PIPELINE}")
        for command in (("diff", "example:gpt", warm), ("check", warm)):
            bench.run(MESHPASS, *command)
        for _ in range(arguments.rounds):
            table = [row for group in groups for row in group(bench)]
    print("| Measure | CPU time, peak memory | Ratio | Target |\n|---|---|---|---|")
    for *cells, met in table:
        print(f"| {' | '.join(map(str, cells))}{'' if met else ', missed'} |")
    return not all(met for *_, met in table)


if __name__ == "__main__":
    sys.exit(main())
