"""Build small training programs with Paddle 2.6.2 and save them as main.pdmodel and startup.pdmodel.

python examples/export.py                                       # the packaged examples, mlp and gpt
python examples/export.py --layers 24 --hidden 1024 --out big   # a GPT of any size
"""

import argparse
import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import paddle
from paddle.base.proto import framework_pb2
from paddle.nn import functional

Tensor: TypeAlias = Any

PACKAGED = Path(__file__).parent / "programs"
SCRIPT_NAME = "examples/export.py"
VOCABULARY, SEQUENCE, HEADS = 128, 16, 4


class Layers:
    """Layers whose parameters have readable names, and whose random initialisers each have their own seed."""

    def __init__(self) -> None:
        self.seeds = itertools.count(1)

    def random(self, name: str, shape: list[int], deviation: float) -> Tensor:
        initializer = paddle.nn.initializer.NormalInitializer(scale=deviation, seed=next(self.seeds))
        return paddle.static.create_parameter(shape, "float32", name, default_initializer=initializer)

    def constant(self, name: str, size: int, value: float) -> Tensor:
        initializer = paddle.nn.initializer.Constant(value)
        return paddle.static.create_parameter([size], "float32", name, default_initializer=initializer)

    def linear(self, name: str, x: Tensor, width: int) -> Tensor:
        weight = self.random(f"{name}.weight", [x.shape[-1], width], x.shape[-1] ** -0.5)
        return functional.linear(x, weight, self.constant(f"{name}.bias", width, 0.0))

    def norm(self, name: str, x: Tensor) -> Tensor:
        width = x.shape[-1]
        weight, bias = self.constant(f"{name}.weight", width, 1.0), self.constant(f"{name}.bias", width, 0.0)
        return functional.layer_norm(x, width, weight, bias)


def mlp() -> None:
    nn = Layers()
    x = paddle.static.data("features", [-1, 32], "float32")
    label = paddle.static.data("label", [-1, 1], "int64")
    x = functional.relu(nn.linear("fc1", x, 64))
    x = functional.relu(nn.linear("fc2", x, 64))
    loss = functional.cross_entropy(nn.linear("classifier", x, 10), label)
    paddle.optimizer.Momentum(0.05, momentum=0.9, weight_decay=1e-4).minimize(loss)


def attention(nn: Layers, name: str, x: Tensor, mask: Tensor) -> Tensor:
    hidden = x.shape[-1]
    by_head = [0, 0, HEADS, hidden // HEADS]
    query = nn.linear(f"{name}.query", x, hidden).reshape(by_head).transpose([0, 2, 1, 3])
    key = nn.linear(f"{name}.key", x, hidden).reshape(by_head).transpose([0, 2, 1, 3])
    value = nn.linear(f"{name}.value", x, hidden).reshape(by_head).transpose([0, 2, 1, 3])
    scores = paddle.matmul(query, key, transpose_y=True) * (hidden // HEADS) ** -0.5
    context = paddle.matmul(functional.softmax(scores + mask), value)
    return nn.linear(f"{name}.out", context.transpose([0, 2, 1, 3]).reshape([0, 0, hidden]), hidden)


def feed_forward(nn: Layers, name: str, x: Tensor) -> Tensor:
    wide = functional.gelu(nn.linear(f"{name}.up", x, 4 * x.shape[-1]))
    return nn.linear(f"{name}.down", wide, x.shape[-1])


def gpt(layers: int, hidden: int) -> None:
    nn = Layers()
    tokens = paddle.static.data("tokens", [-1, SEQUENCE], "int64")
    labels = paddle.static.data("labels", [-1, SEQUENCE, 1], "int64")
    table = nn.random("embedding.weight", [VOCABULARY, hidden], 0.05)
    x = functional.embedding(tokens, table) + nn.random("position.weight", [SEQUENCE, hidden], 0.05)
    mask = paddle.triu(paddle.full([SEQUENCE, SEQUENCE], -1e4), diagonal=1)
    for i in range(layers):
        x = x + attention(nn, f"layer{i}.attn", nn.norm(f"layer{i}.norm1", x), mask)
        x = x + feed_forward(nn, f"layer{i}.mlp", nn.norm(f"layer{i}.norm2", x))
    logits = paddle.matmul(nn.norm("final_norm", x), table, transpose_y=True)
    loss = functional.cross_entropy(logits, labels)
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    paddle.optimizer.AdamW(1e-3, epsilon=1e-6, weight_decay=0.01, grad_clip=clip).minimize(loss)


def model_frames(stack: list[str]) -> list[str]:
    """The frames of this script below `export`. Paddle records each as a location and a line of source."""
    here = f'"{__file__}"'
    frames = [(place, source) for place, source in zip(stack[::2], stack[1::2]) if here in place]
    start = next((i + 1 for i, (place, _) in enumerate(frames) if place.endswith(" in export")), 0)
    return [line for place, source in frames[start:] for line in (place.replace(here, f'"{SCRIPT_NAME}"'), source)]


def portable_bytes(program: Any) -> bytes:
    """The program with no path of this machine, and with attributes in an order that no hash table decides."""
    desc = framework_pb2.ProgramDesc.FromString(program.desc.serialize_to_string())
    for block in desc.blocks:
        for op in block.ops:
            op.attrs.sort(key=lambda attribute: attribute.name)
            for attribute in op.attrs:
                if attribute.name == "op_callstack":
                    attribute.strings[:] = model_frames(list(attribute.strings))
    return bytes(desc.SerializeToString())


def export(model: Callable[[], None], folder: Path) -> None:
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard():
        model()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "main.pdmodel").write_bytes(portable_bytes(main))
    (folder / "startup.pdmodel").write_bytes(portable_bytes(startup))
    print(f"{folder}: {len(main.global_block().ops)} ops")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, help="export only a GPT, of this depth (default 2)")
    parser.add_argument("--hidden", type=int, help="export only a GPT, of this width (default 64)")
    parser.add_argument("--out", type=Path, help="the folder to write (default: the packaged examples)")
    arguments = parser.parse_args()
    if arguments.layers is not None and arguments.layers < 1:
        parser.error("--layers must be at least 1")
    if arguments.hidden is not None and (arguments.hidden < 1 or arguments.hidden % HEADS):
        parser.error(f"--hidden must be a positive multiple of {HEADS}, the number of attention heads")
    if (arguments.layers or arguments.hidden) and not arguments.out:
        parser.error("--layers and --hidden need --out")
    return arguments


def run() -> None:
    arguments = parse_arguments()
    paddle.enable_static()
    sized_gpt = partial(gpt, arguments.layers or 2, arguments.hidden or 64)
    if arguments.layers or arguments.hidden:
        export(sized_gpt, arguments.out)
    else:
        folder = arguments.out or PACKAGED
        export(mlp, folder / "mlp")
        export(sized_gpt, folder / "gpt")


if __name__ == "__main__":
    run()
