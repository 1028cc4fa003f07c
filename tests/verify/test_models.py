"""`verify` on two inference models."""

import json
import shutil

import numpy as np
import paddle
import pytest
from paddle import nn

from support import descs, inference
from support.commands import invoke, passes, refusal, run
from support.served import save

IMAGE, ROWS = {"x": [-1, 3, -1, -1]}, {"x": [-1, 8]}


def two_heads(x):
    body = nn.Sequential(nn.Conv2D(3, 4, 3), nn.ReLU(), nn.Conv2D(4, 4, 3))
    first, second, features = nn.Linear(4, 5), nn.Linear(4, 5), body(x).mean([2, 3])
    return first(features), second(features)


def layers(x):
    return nn.Linear(8, 6)(paddle.tanh(nn.Linear(8, 8)(x)))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model") / "a", two_heads, IMAGE)


def verdict(*arguments):
    result = invoke("verify", *arguments, "--format", "json")
    found = json.loads(result.stdout)
    assert result.exit_code == ["equal", "different", "cannot_tell"].index(found["verdict"])
    return found


def rewritten(source, folder, *specs):
    run("apply", source, *passes(*specs), "-o", folder / "b.pdmodel")
    return folder / "b.pdmodel"


@pytest.mark.parametrize(
    "specs",
    [
        ["dead-code", "strip-callstacks"],
        ["cut:outputs=relu_0.tmp_0"],
        ["cut:inputs=relu_0.tmp_0"],
        ["cut:inputs=conv2d_1.w_0"],
        ["cut:outputs=save_infer_model/scale_1.tmp_0+save_infer_model/scale_0.tmp_0"],
        ["set-shape:shape=1+3+20+24"],
        ["amp"],
        ["amp:level=o2,dtype=bf16"],
        ["cut:inputs=relu_0.tmp_0", "amp:level=o2"],
    ],
    ids=" ".join,
)
def test_right_edits_pass_in_both_directions(model, tmp_path, specs):
    edited = rewritten(model, tmp_path, *specs)
    for found in (verdict(model, edited), verdict(edited, model)):
        assert found["verdict"] == "equal", found
        assert found["outputs"]
        assert all((output["error"] > 0) == ("amp" in specs[-1]) for output in found["outputs"])


@pytest.mark.parametrize("name", ["transformer", "loop"])
def test_apply_verifies_what_it_writes(name, tmp_path):
    result = run("apply", inference.saved(name), "-p", "amp:level=o2", "--verify", "-o", tmp_path / "b.pdmodel")
    assert "verified: the two models give the same outputs (float16)" in result.stdout


@pytest.mark.parametrize("specs", [["dead-code"], ["amp:level=o2"]], ids=" ".join)
def test_a_slightly_changed_weight_is_found(model, tmp_path, specs):
    change = {"conv2d_1.w_0": lambda w: w * (1.005 if specs == ["dead-code"] else 1.1)}
    changed = rewritten(save(tmp_path / "changed", two_heads, IMAGE, change), tmp_path, *specs)
    mismatch = verdict(model, changed)["mismatch"]
    assert mismatch["tensor"] == "conv2d_3.tmp_0"
    assert "the weight conv2d_1.w_0" in mismatch["problem"]


def test_a_fault_smaller_than_half_rounding_is_found(tmp_path):
    right = save(tmp_path / "a", lambda x: layers(x * 2.0), ROWS)
    wrong = rewritten(save(tmp_path / "wrong", lambda x: layers(x * 2.004), ROWS), tmp_path, "amp:level=o2")
    mismatch = verdict(right, wrong)["mismatch"]
    assert (mismatch["tensor"], mismatch["problem"]) == ("tmp_0", "it is 1.002 times what it should be")
    assert mismatch["when"].endswith("without rounding")


def under_other_names(forward):
    def renamed(*feeds):
        with paddle.utils.unique_name.guard("other_"):  # layers add the prefix twice
            return forward(*feeds)

    return renamed


def test_other_names_are_paired_by_position(model, tmp_path):
    feeds = {"image": IMAGE["x"]}
    assert verdict(model, save(tmp_path / "same", under_other_names(two_heads), feeds))["verdict"] == "equal"
    changed = save(tmp_path / "b", under_other_names(two_heads), feeds, {"other_other_conv2d_1.w_0": lambda w: w[::-1]})
    assert verdict(model, changed)["mismatch"]["tensor"] == "other_other_conv2d_3.tmp_0"


def test_swapped_outputs_are_found(model, tmp_path):
    exported = save(tmp_path / "exported", lambda x: two_heads(x)[::-1], IMAGE)
    assert "it has the values of the output" in verdict(model, exported)["mismatch"]["problem"]
    edited = rewritten(model, tmp_path, "dead-code")
    program = descs.load(edited)
    first, second = (op.inputs[0].arguments for op in program.blocks[0].ops if op.type == "fetch")
    first[0], second[0] = second[0], first[0]
    edited.write_bytes(program.SerializeToString())
    assert "the outputs are swapped" in verdict(model, edited)["mismatch"]["problem"]


def test_an_overflow_is_found_and_nothing_is_written(tmp_path):
    change = {"linear_0.w_0": lambda w: w * 1e3, "linear_1.w_0": lambda w: w * 1e3}
    large = save(tmp_path / "a", lambda x: nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))(x), ROWS, change)
    result = run("apply", large, "-p", "amp", "--verify", "-o", tmp_path / "b.pdmodel", status=1)
    assert "tensor   linear_3.tmp_0" in result.stdout
    assert "it overflows float16" in result.stdout
    assert not (tmp_path / "b.pdmodel").exists()
    run("apply", large, "-p", "amp:dtype=bf16", "--verify")


BLIND = {
    "is constant": lambda x: paddle.nn.functional.relu(layers(x) - 100),
    "hardly changes": lambda x: layers(x * 1e-7) + paddle.arange(6, dtype="float32"),
    "is saturated": lambda x: paddle.nn.functional.sigmoid(layers(x) - 30),
    "is not finite": lambda x: paddle.log(layers(x) - 100),
    "is empty": lambda x: paddle.masked_select(y := layers(x), y > 100),
    "draws random numbers": lambda x: layers(x) + paddle.rand([6]),
}


@pytest.mark.parametrize("reason", BLIND)
def test_outputs_that_show_nothing_do_not_pass(tmp_path, reason):
    blind = save(tmp_path / "a", BLIND[reason], ROWS)
    assert reason in verdict(blind, blind)["reason"]


def test_labels_that_agree_do_not_hide_a_change(tmp_path):
    a = save(tmp_path / "a", lambda x: layers(x).argmax(1), ROWS)
    b = save(tmp_path / "b", lambda x: layers(x).argmax(1), ROWS, {"linear_0.w_0": lambda w: w * 1.01})
    assert verdict(a, a)["verdict"] == "equal"
    assert "is chosen from" in verdict(a, b)["reason"]


@pytest.mark.parametrize("spec", ["dead-code", "amp", "amp:level=o2"])
def test_a_changed_weight_that_the_inputs_miss_does_not_pass(tmp_path, spec):
    def forward(x):
        first, second = nn.Linear(8, 6), nn.Linear(8, 6)
        return first(x) + paddle.nn.functional.relu(second(x) - 100)

    a, changed = save(tmp_path / "a", forward, ROWS), save(tmp_path / "c", forward, ROWS, {"linear_1.w_0": np.negative})
    assert "other values for linear_1.w_0" in verdict(a, rewritten(changed, tmp_path, spec))["reason"]


def test_weights_that_make_up_for_each_other_pass(tmp_path):
    def forward(x):
        return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 6))(x)

    balanced = {"linear_0.w_0": lambda w: w * 3, "linear_1.w_0": lambda w: w / 3}
    a, b = save(tmp_path / "a", forward, ROWS), save(tmp_path / "b", forward, ROWS, balanced)
    assert verdict(a, b)["verdict"] == "equal"


@pytest.mark.parametrize("out", ["b.pdmodel", "b.json"])
def test_a_folded_cut_passes_in_either_format(tmp_path, out):
    source = inference.saved("resnet")
    run("apply", source, *passes("cut:outputs=relu_2.tmp_0,rename=early", "fold"), "--verify", "-o", tmp_path / out)
    run("apply", source, "-p", "cut:outputs=relu_2.tmp_0", "-o", tmp_path / "a.pdmodel")
    assert verdict(tmp_path / "a.pdmodel", tmp_path / out)["verdict"] == "equal"


def test_outputs_that_exchange_their_names_pass(model, tmp_path):
    run("apply", model, "-p", "cut:outputs=relu_0.tmp_0+mean_0.tmp_0,rename=first+second", "-o", tmp_path / "a.pdmodel")
    renamed = rewritten(model, tmp_path, "cut:outputs=relu_0.tmp_0+mean_0.tmp_0,rename=second+first")
    assert verdict(model, renamed)["verdict"] == verdict(tmp_path / "a.pdmodel", renamed)["verdict"] == "equal"


@pytest.mark.parametrize(("threshold", "expected"), [(0.2, "equal"), (0.9999, "cannot_tell")])
def test_a_detector_shows_something_only_if_it_finds_boxes(tmp_path, threshold, expected):
    def detector(x, size):
        boxes, scores = paddle.vision.ops.yolo_box(nn.Conv2D(3, 7, 32, 32)(x), size, [10, 13], 2, 0.01, 32)
        return paddle.vision.ops.matrix_nms(boxes, scores.transpose([0, 2, 1]), threshold, threshold, 9, 5)[:2]

    a = save(tmp_path / "a", detector, IMAGE | {"size": ([-1, 2], "int32")})
    assert verdict(a, a)["verdict"] == expected


def test_a_choice_that_rounding_tips_is_no_mismatch(tmp_path):
    close = {"linear_0.w_0": lambda w: w[:, :1] + w * 1e-4}
    a = save(tmp_path / "a", lambda x: nn.Linear(8, 6)(x).argmax(1), ROWS, close)
    assert "chooses otherwise" in verdict(a, rewritten(a, tmp_path, "amp:dtype=bf16"))["reason"]


def test_missing_weights_and_unrelated_outputs(model, tmp_path):
    alone = shutil.copy(model, tmp_path / "alone.pdmodel")
    assert "no weights were found" in verdict(model, alone)["reason"]
    other = rewritten(save(tmp_path / "other", layers, ROWS), tmp_path, "cut:outputs=tanh_0.tmp_0")
    run("apply", model, "-p", "cut:outputs=relu_0.tmp_0+mean_0.tmp_0", "-o", tmp_path / "a.pdmodel")
    assert "share no output" in verdict(tmp_path / "a.pdmodel", other)["reason"]


def test_a_model_that_cannot_run_differs(model, tmp_path):
    broken = rewritten(model, tmp_path, "dead-code")
    program = descs.load(broken)
    descs.replace_ops(program.blocks[0], [op for op in program.blocks[0].ops if op.type != "relu"])
    broken.write_bytes(program.SerializeToString())
    assert verdict(model, broken)["verdict"] == "different"


def test_real_inputs_show_what_made_up_ones_cannot(tmp_path):
    def gated(x):
        return layers(paddle.nn.functional.relu(x - 100))

    a = save(tmp_path / "a", gated, ROWS)
    b = save(tmp_path / "b", gated, ROWS, {"linear_1.w_0": lambda w: -w})
    assert verdict(a, b)["verdict"] == "cannot_tell"
    for shape in ([3, 8], [2, 3, 8]):
        np.savez(tmp_path / "feeds.npz", x=np.random.default_rng(0).uniform(100, 101, shape))
        assert verdict(a, a, "--feeds", tmp_path / "feeds.npz")["verdict"] == "equal"
        assert verdict(a, b, "--feeds", tmp_path / "feeds.npz")["verdict"] == "different"


def test_paddle_runs_the_ops_that_have_no_kernel(tmp_path):
    a = save(tmp_path / "a", lambda x: paddle.lgamma(layers(x) + 9), ROWS)
    found = verdict(a, rewritten(a, tmp_path, "amp"))
    assert (found["verdict"], found["notes"]) == ("equal", ["lgamma has no kernel here, so Paddle ran it"])


def test_bad_arguments_are_refused(model, tmp_path):
    np.savez(tmp_path / "name.npz", y=np.zeros((1, 3, 8, 8)))
    np.savez(tmp_path / "shape.npz", x=np.zeros((1, 8, 8, 3)))
    assert "but the feeds are x" in refusal("verify", model, model, "--feeds", tmp_path / "name.npz")
    assert "has the shape [1, 8, 8, 3]" in refusal("verify", model, model, "--feeds", tmp_path / "shape.npz")
    assert "--launch is for training" in refusal("verify", model, model, "--launch")
    assert "two programs of one kind" in refusal("verify", model, "example:mlp")


def normalised(x, slope=0.1):
    norm = nn.BatchNorm(4, is_test=True, use_global_stats=True)
    return nn.functional.leaky_relu(norm(nn.Conv2D(3, 4, 3)(x)), slope)


def test_small_faults_are_found_after_fold_and_amp_in_one_step(tmp_path):
    def half(name, forward, change=None):
        statistics = {"batch_norm_0.w_0": lambda w: w * 1.37} | (change or {})
        source = save(tmp_path / name, forward, IMAGE, statistics)
        return source, rewritten(source, tmp_path / f"{name}_half", "fold", "amp:level=o2")

    right, edited = half("a", normalised)
    assert verdict(right, edited)["verdict"] == verdict(edited, right)["verdict"] == "equal"
    _, other_slope = half("slope", lambda x: normalised(x, 0.102))
    assert verdict(right, other_slope)["mismatch"]["when"].endswith("without rounding")
    _, other_weight = half("weight", normalised, {"conv2d_0.w_0": lambda w: w * 1.01})
    assert "is not what fold makes of" in verdict(right, other_weight)["reason"]


def test_half_precision_never_passes_beyond_its_limit(tmp_path):
    """The difference of close values amplifies rounding."""

    def difference(x):
        layer = nn.Linear(8, 6)
        return paddle.subtract(layer(x + 60), layer(x * 0 + 60))

    a = save(tmp_path / "a", difference, ROWS)
    found = verdict(a, rewritten(a, tmp_path, "amp"))
    assert 0.02 < found["outputs"][0]["error"] < 0.05
    assert "past the limit of 0.02" in found["reason"]


def test_a_single_number_in_another_shape_differs(tmp_path):
    scalar = save(tmp_path / "a", lambda x: layers(x).sum(), ROWS)
    matrix = save(tmp_path / "b", lambda x: layers(x).sum(keepdim=True), ROWS)
    assert verdict(scalar, matrix)["mismatch"]["problem"] == "its shape is [1, 1], not []"
