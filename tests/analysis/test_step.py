import pytest

import meshpass
from meshpass.analysis.dataflow import Flow
from meshpass.analysis.step import step_of
from support import descs, models
from support.cluster import loss_name
from support.sketch import op, program


def step(folder):
    return step_of(meshpass.load(folder).main)


def test_a_reader_sees_the_last_writer_before_it():
    first, again, reader = op("relu", "a", "x"), op("exp", "a", "a"), op("abs", "b", "a")
    flow = Flow(program([first, again, reader]))
    assert [flow.producer("a", made) for made in (first, again, reader)] == [None, first, again]


@pytest.mark.parametrize("name", ["gpt", "cond", "while_loop", "schedule"])
def test_the_loss_and_each_gradients_last_writer_are_found(model, name):
    found = step(model(name))
    assert found.loss == loss_name(descs.load(model(name) / "main.pdmodel"))
    parameters = {name for name, var in found.vars.items() if var.is_parameter}
    assert sorted(gradient.parameter for gradient in found.gradients) == sorted(parameters)
    for gradient in found.gradients:
        assert gradient.writer is [made for made in found.backward if gradient.name in made.writes][-1]


def test_a_gradient_is_traced_back_through_decay_and_clip(model):
    for gradient in step(model(models.with_optimizer("adam", "norm", "l2"))).gradients:
        assert gradient.name == f"{gradient.parameter}@GRAD" != gradient.optimizer.input("Grad")


def test_frozen_and_unused_parameters_have_no_gradient(model):
    layers = {gradient.parameter.partition(".")[0] for gradient in step(model("finetune")).gradients}
    assert layers == {"linear_3", "linear_6", "linear_8"}  # linear_0 is frozen, and linear_2 unused


def test_the_schedule_is_told_from_the_forward_pass(model):
    found = step(model("schedule"))
    assert {"increment", "conditional_block"} <= {made.type for made in found.schedule}
    assert not {"increment", "conditional_block"} & {made.type for made in found.forward}
