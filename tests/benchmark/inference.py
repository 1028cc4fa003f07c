"""The memory that folding and converting take, for a model with 1 GB of weights. Needs Linux and the `test` extra.

python tests/benchmark/inference.py

Exits with 1 if a command takes 500 MB or more.
"""

import sys
import tempfile
from pathlib import Path

from run import MESHPASS, Bench

MOST_MEGABYTES = 500


def save(prefix):
    """Its largest weight alone is over the limit, and 24 others are transposed at each run."""
    import paddle
    from paddle import nn

    class Transposed(nn.Linear):
        def forward(self, x):
            return x @ self.weight.t() + self.bias

    layers = [nn.Conv2D(2048, 8192, 3), nn.BatchNorm2D(8192), nn.Flatten(), nn.Linear(8192, 2048), nn.Dropout()]
    for _ in range(24):
        layers += [nn.ReLU(), Transposed(2048, 2048), nn.BatchNorm1D(2048)]
    model = nn.Sequential(*layers)
    model.eval()
    paddle.jit.save(model, prefix, [paddle.static.InputSpec([-1, 2048, 3, 3], "float32", "x")])


def main():
    with tempfile.TemporaryDirectory() as scratch:
        bench, saved = Bench(Path(scratch)), Path(scratch, "saved/model.pdmodel")
        bench.run(sys.executable, __file__, saved.with_suffix(""))
        print(f"weights: {saved.with_suffix('.pdiparams').stat().st_size / 1e9:.2f} GB")
        as_json, back = Path(scratch, "json/inference.json"), Path(scratch, "back/model.pdmodel")
        runs = {
            "fold, and write JSON": (saved, "-p", "fold", "-o", as_json),
            "convert that to ProgramDesc": (as_json, "-o", back),
            "fold, and write float16": (saved, "-p", "fold", "-p", "amp:level=o2", "-o", back, "--force"),
        }
        used = {title: bench.run(MESHPASS, "apply", *arguments)[0] for title, arguments in runs.items()}
        is_folded = "batch_norm(" not in bench.run(MESHPASS, "show", back)[1]
    for title, usage in used.items():
        print(f"{title}: {usage}")
    return not is_folded or any(usage.megabytes >= MOST_MEGABYTES for usage in used.values())


if __name__ == "__main__":
    sys.exit(save(sys.argv[1]) if sys.argv[1:] else main())
