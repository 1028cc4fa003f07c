"""Questions about the dtypes in a written job."""

from support import descs
from support.half import HALF

HEAVY = {"matmul_v2", "bmm", "einsum", "conv2d", "depthwise_conv2d", "conv2d_transpose"}


class Written:
    """The main program of a job's first rank."""

    def __init__(self, job):
        self.main = descs.load(min(job.rglob("main.pdmodel")))
        self.ops = list(descs.every_op(self.main))
        self.dtypes = {v.name: descs.dtype_of(v) for block in self.main.blocks for v in block.vars}

    def of_type(self, *types):
        return [op for op in self.ops if op.type in types]

    def dtypes_in(self, slot, *types):
        """The dtypes in this slot of all ops of these types."""
        return {self.dtypes[name] for op in self.of_type(*types) for at, name in descs.operands(op) if at == slot}

    def heavy_dtypes(self):
        """The dtypes that matmuls, convolutions and their gradients read."""
        heavy = (op for op in self.ops if op.type.removesuffix("_grad") in HEAVY)
        return {self.dtypes[name] for op in heavy for names in descs.inputs(op).values() for name in names}

    def half_state(self):
        return {v.name for v in self.main.blocks[0].vars if v.persistable and descs.dtype_of(v) in HALF}

    def casts(self):
        """(source, target) of each cast."""
        return [(descs.inputs(op)["X"][0], descs.outputs(op)["Out"][0]) for op in self.of_type("cast")]

    def gradient_casts(self):
        """The casts that read the gradient of a parameter, or its accumulator."""
        parameters = {v.name for v in self.main.blocks[0].vars if v.is_parameter}
        return [pair for pair in self.casts() if "@GRAD" in pair[0] and pair[0].partition("@GRAD")[0] in parameters]
