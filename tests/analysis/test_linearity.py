"""Which ops are not linear in the loss's gradient."""

import pytest

import meshpass
from meshpass.analysis.linearity import non_linear_ops
from support.models import ZOO, hooks, precision


def offenders(folder, *passes, mesh=None):
    job = meshpass.load(folder)
    return [op.type for op in non_linear_ops((meshpass.apply(job, passes, mesh=mesh) if passes else job).main)]


@pytest.mark.parametrize(
    "builder",
    [*ZOO, precision.nested, hooks.gradient_penalty, hooks.partly_by_hand, *map(hooks.hooked, hooks.LINEAR_HOOKS)],
)
def test_a_linear_backward_pass_has_no_offender(model, builder):
    assert offenders(model(builder)) == []


@pytest.mark.parametrize(
    ("hook", "first"),
    [
        ("clip", "clip"),
        ("bias", "scale"),
        ("decay", "elementwise_add"),
        ("product", "elementwise_mul"),
        ("normalise", "p_norm"),
        ("unknown", "atan2"),
    ],
)
def test_a_hook_that_is_not_linear_is_found(model, hook, first):
    assert offenders(model(hooks.hooked(hook)))[0] == first


@pytest.mark.parametrize(
    "passes",
    [
        ["amp:level=o2", "master-grad", "recompute", "gradient-merge:steps=2"],
        ["gradient-merge:steps=2", "amp"],
        ["tensor-parallel", "amp:dtype=bfloat16"],
    ],
    ids="-".join,
)
def test_what_passes_insert_neither_offends_nor_hides_an_offender(model, passes):
    mesh = "mp=2" if "tensor-parallel" in passes else None
    assert offenders(model("gpt"), *passes, mesh=mesh) == []
    passes = [name for name in passes if name != "recompute"]  # two layers are too few for it
    assert offenders(model(hooks.error_clip), *passes, mesh=mesh) == ["clip"]
