"""The stages that shard the model take every variable for a whole tensor."""

from dataclasses import dataclass, replace

import pytest

import meshpass
from meshpass import Edit, MeshpassError, Pass
from meshpass.ir.plan import ChosenLayouts


@dataclass(frozen=True)
class SplitAgain(Pass):
    name = "split-again"

    def run(self, job):
        edit = Edit(job, self.name)
        weight = next(var for var in job.main.vars.values() if var.is_parameter and "mp" in var.mapping)
        edit.plan = replace(job.plan, chosen=ChosenLayouts(self.name, {weight.name: weight.mapping}))
        return edit


def test_they_refuse_to_run_a_second_time(model):
    job = meshpass.apply(meshpass.load(model("mlp")), ["tensor-parallel"], mesh="mp=2")
    with pytest.raises(MeshpassError, match="split-again: tensor-parallel has partitioned the program already"):
        meshpass.apply(job, [SplitAgain()])
