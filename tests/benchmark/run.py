"""Paddle's own passes, meshpass and the floor, side by side. Needs the `test` extra, and an idle Linux machine.

python tests/benchmark/run.py [--models FOLDER] [--runs N]

Prints the table of docs/performance.md, and exits with 1 if a target is missed.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
MESHPASS = Path(sys.executable).with_name("meshpass")
PIPELINE = "-p amp -p recompute -p sharding:stage=2 -p gradient-merge:steps=4"


class Usage(NamedTuple):
    seconds: float  # of CPU, user and system, for the whole process
    megabytes: float
    printed: str = ""

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.megabytes:,.0f} MB"


class Bench:
    def __init__(self, scratch, models, runs):
        self.scratch, self.models, self.runs = scratch, models, runs
        # An installed package has its bytecode compiled, whatever this shell says about writing it.
        self.environment = os.environ | {
            "PYTHONPYCACHEPREFIX": str(scratch / "bytecode"),
            "PYTHONDONTWRITEBYTECODE": "",
        }

    def once(self, *command):
        with (self.scratch / "out").open("w+") as out, (self.scratch / "errors").open("w+") as errors:
            process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=errors, env=self.environment)
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{(self.scratch / 'errors').read_text()[-2000:]}")
        return Usage(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, (self.scratch / "out").read_text())

    def median(self, *command, output=None, runs=None):
        found = []
        for _ in range(runs or self.runs):
            if output is not None:
                shutil.rmtree(output, ignore_errors=True)
            found.append(self.once(*command))
        usage = Usage(*(statistics.median(each[field] for each in found) for field in (0, 1)))
        print(f"{usage}: {' '.join(Path(str(word)).name for word in command)}", file=sys.stderr)
        return usage

    def model(self, layers):
        folder = self.models / f"gpt{layers}"
        if not (folder / "main.pdmodel").exists():
            self.once(sys.executable, HERE / "model.py", layers, folder)
        return folder

    def apply(self, layers, arguments):
        job = self.scratch / f"job{layers}"
        return self.median(MESHPASS, "apply", self.model(layers), *arguments.split(), "-o", job, output=job)

    def by_depth(self, layers):
        found, job = {}, self.scratch / f"job{layers}"
        found["`tensor-parallel`"] = self.apply(layers, "--mesh mp=4 -p tensor-parallel")
        found["the pipeline"] = self.apply(layers, f"--mesh dp=8 {PIPELINE}")
        found["`diff`"] = self.median(MESHPASS, "diff", self.model(layers), job)
        found["`check`"] = self.median(MESHPASS, "check", job)
        shutil.rmtree(job)
        return found


def measure(bench):
    """Rows of (what, the figures, a ratio as text, the target, whether it is met)."""
    bench.once(MESHPASS, "apply", "example:gpt", "--mesh", "dp=2,mp=2", "-p", "tensor-parallel", *PIPELINE.split())
    peer = bench.once(sys.executable, HERE / "peer.py", 48)
    peer = peer._replace(seconds=float(peer.printed.split()[-1]))
    copies = bench.scratch / "copies"
    floor = bench.median(sys.executable, HERE / "floor.py", bench.model(48), copies, output=copies)
    shallow, deep = bench.by_depth(48), bench.by_depth(480)
    ours, diff = shallow["the pipeline"], shallow["`diff`"]
    yield "Paddle's passes, one rank", peer, "", "", True
    yield "The floor, eight copies", floor, "", "", True
    faster, smaller = peer.seconds / ours.seconds, ours.megabytes / peer.megabytes
    met = faster >= 30 and smaller <= 0.5
    yield "meshpass, eight ranks", ours, f"{faster:.0f}x faster, {smaller:.2f} of the memory", "30x, 0.5", met
    yield (
        "`diff` of that job",
        diff,
        f"{diff.seconds / ours.seconds:.2f} of the rewrite",
        "1",
        diff.seconds <= ours.seconds,
    )
    for title, usage in deep.items():
        yield growth(f"480 layers against 48: {title}", shallow[title], usage, 12, 12)
    few, many = (bench.apply(48, f"--mesh dp={ranks} -p strip-callstacks {PIPELINE}") for ranks in (8, 64))
    yield growth("dp=64 against dp=8, without call stacks", few, many, 3, 1.05)
    click, ready = (
        bench.median(*command, runs=21) for command in ([sys.executable, "-c", "import click"], [MESHPASS, "--help"])
    )
    ratio = ready.seconds / click.seconds
    yield (
        "`--help` against `import click`",
        f"{ready.seconds:.3f} s against {click.seconds:.3f} s",
        f"{ratio:.1f}x",
        "2x",
        ratio <= 2,
    )


def growth(title, small, large, most_time, most_memory):
    time, memory = large.seconds / small.seconds, large.megabytes / small.megabytes
    met = time <= most_time and memory <= most_memory
    return title, f"{large} against {small}", f"{time:.1f}x, {memory:.2f}x", f"{most_time}x, {most_memory}x", met


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", type=Path, help="keep the exported models here, for the next run")
    parser.add_argument("--runs", type=int, default=3, help="take the median of this many; the peer runs once")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = list(measure(Bench(Path(scratch), arguments.models or Path(scratch), arguments.runs)))
    print("| Measure | CPU time, peak memory | Ratio | Target |\n|---|---|---|---|")
    for *cells, met in rows:
        print(f"| {' | '.join(map(str, cells))}{'' if met else ', missed'} |")
    return not all(met for *_, met in rows)


if __name__ == "__main__":
    sys.exit(main())
