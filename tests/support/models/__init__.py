"""Tiny training programs, built by real Paddle.

A builder takes no argument and returns (loss, optimizer), or only the loss if it has called `minimize` itself.
"""

import warnings
from pathlib import Path

import numpy as np
import paddle

from support import descs, feeds
from support.models import control_flow, dense, sequence, vision
from support.models.optimizers import CLIPS, DECAYS, OPTIMIZERS, with_optimizer

__all__ = ["CLIPS", "DECAYS", "OPTIMIZERS", "ZOO", "export", "with_optimizer"]

ZOO = {builder.__name__: builder for module in (dense, sequence, control_flow, vision) for builder in module.BUILDERS}


def build(builder):
    main, startup = paddle.static.Program(), paddle.static.Program()
    paddle.enable_static()
    with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Paddle's notes on how it has changed since 1.x
        built = builder()
        if isinstance(built, tuple):
            loss, optimizer = built
            optimizer.minimize(loss)
    return [descs.schema.ProgramDesc.FromString(program.desc.serialize_to_string()) for program in (main, startup)]


def export(builder_or_name, folder):
    """Write main.pdmodel, startup.pdmodel and feeds.npz into the folder, and return it."""
    main, startup = build(ZOO[builder_or_name] if isinstance(builder_or_name, str) else builder_or_name)
    for seed, op in enumerate(descs.every_op(startup), start=1):
        if op.type.endswith("_random"):
            descs.set_attribute(op, "seed", seed)
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name, program in (("main", main), ("startup", startup)):
        for attribute in (a for op in descs.every_op(program) for a in op.attrs if a.name == "op_callstack"):
            del attribute.strings[:-12]  # six frames reach the builder; the rest is pytest, and most of the file
        (folder / f"{name}.pdmodel").write_bytes(program.SerializeToString())
    np.savez(folder / "feeds.npz", **feeds.made_up(main))
    return folder
