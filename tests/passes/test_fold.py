"""Folded models give the outputs of their originals, in real Paddle."""

import collections
import shutil
import warnings

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F
from paddle.static import InputSpec

import meshpass
from support.commands import refusal, report, run
from support.inference import Encoder, Looping
from support.models.vision import NarrowResNet

IMAGES, SEQUENCES, ROWS = [-1, 4, 6, 6], [-1, 4, 6], [-1, 4]


class Net(nn.Layer):
    """`forward(self, x)`, with the named layers."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.steps = [forward]
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.steps[0](self, x)


def weight(*shape):
    return paddle.create_parameter(shape, "float32", default_initializer=nn.initializer.Normal())


@pytest.fixture(autouse=True)
def dynamic_mode():
    was_static = not paddle.in_dynamic_mode()
    paddle.disable_static()
    paddle.seed(0)
    with warnings.catch_warnings(), paddle.utils.unique_name.guard():
        warnings.simplefilter("ignore")
        yield
    if was_static:
        paddle.enable_static()


def save(layer, shape, folder, dtype="float32", *, trained=False):
    """Fresh batch norms are all but identities, so they get values of their own."""
    random = np.random.default_rng(0)
    for tensor in layer.state_dict().values():
        if len(tensor.shape) == 1:
            tensor.set_value(random.uniform(0.5, 1.5, tensor.shape).astype(tensor.numpy().dtype))
    layer.train() if trained else layer.eval()
    paddle.jit.save(layer, str(folder / "model"), [InputSpec(shape, dtype, "x")])
    return next(path for path in folder.iterdir() if path.suffix in (".pdmodel", ".json"))


def outputs(path, x):
    loaded = paddle.jit.load(str(path.with_suffix("")))
    loaded.eval()
    return [each.numpy() for each in paddle.utils.flatten(loaded(paddle.to_tensor(x)))]


class Folded:
    """Folds the layer, and checks its outputs."""

    def __init__(self, layer, shape, folder, dtype="float32"):
        self.before = save(layer, shape, folder / "before", dtype)
        self.after = folder / "after" / self.before.name
        self.notes = "\n".join(report("apply", self.before, "-p", "fold", "-o", self.after)["notes"])
        x = (np.random.default_rng(1).normal(size=[3, *shape[1:]]) * 2 % 5).astype(dtype)
        for found, expected in zip(outputs(self.after, x), outputs(self.before, x), strict=True):
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
            assert np.linalg.norm(found - expected) <= 1e-5 * np.linalg.norm(expected)
        self.ops = collections.Counter(op.type for op in meshpass.load(self.after).main.all_ops())
        sizes = [path.with_suffix(".pdiparams").stat().st_size for path in (self.before, self.after)]
        assert sizes[1] <= 1.01 * sizes[0] + 1024


def mobilenet():
    model = paddle.vision.models.MobileNetV2(scale=0.1, num_classes=5)
    return nn.Sequential(*list(model.features)[:5], nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Dropout(0.2))


@pytest.mark.paddle3
@pytest.mark.parametrize(
    ("make", "shape", "dtype"),
    [
        (lambda: NarrowResNet(paddle.vision.models.resnet.BasicBlock, 18, num_classes=0), [-1, 3, 32, 32], "float32"),
        (mobilenet, [-1, 3, 32, 32], "float32"),
        (Encoder, [-1, 6], "int64"),
    ],
    ids=["resnet", "mobilenet", "transformer"],
)
def test_whole_models_keep_their_outputs_and_lose_their_batch_norms(make, shape, dtype, tmp_path):
    folded = Folded(make(), shape, tmp_path, dtype)
    assert folded.ops["batch_norm"] == folded.ops["dropout"] == 0
    assert sum(folded.ops.values()) <= len(meshpass.load(folded.before).main.ops)
    run("check", folded.after)


def transposed_norm():
    swap = [0, 2, 1]
    return Net(lambda s, x: s.n(s.a(x).transpose(swap)).transpose(swap), a=nn.Linear(6, 4), n=nn.BatchNorm1D(4))


LAST = {"data_format": "NHWC"}
MERGED = {
    "bias": (lambda: [nn.Conv2D(4, 6, 3), nn.BatchNorm2D(6)], IMAGES),
    "one channel": (lambda: [nn.Conv2D(4, 1, 3), nn.BatchNorm2D(1)], IMAGES),
    "groups": (lambda: [nn.Conv2D(4, 8, 3, groups=4), nn.BatchNorm2D(8, epsilon=1e-3)], IMAGES),
    "channels last": (lambda: [nn.Conv2D(6, 6, 1, **LAST), nn.BatchNorm2D(6, **LAST)], IMAGES),
    "transposed": (lambda: [nn.Conv2DTranspose(4, 4, 2, stride=2), nn.BatchNorm2D(4)], IMAGES),
    "transposed groups": (lambda: [nn.Conv2DTranspose(4, 6, 3, groups=2), nn.BatchNorm2D(6)], IMAGES),
    "1d": (lambda: [nn.Conv1D(4, 4, 3), nn.BatchNorm1D(4)], SEQUENCES),
    "3d": (lambda: [nn.Conv3D(4, 2, 2), nn.BatchNorm3D(2)], [*IMAGES, 3]),
    "linear": (lambda: [nn.Linear(4, 4), nn.Dropout(), nn.BatchNorm1D(4)], ROWS),
    "two norms": (lambda: [nn.Linear(4, 5), nn.BatchNorm1D(5), nn.BatchNorm1D(5)], ROWS),
    "swapped axes": (lambda: [transposed_norm()], SEQUENCES),
    "weight norm": (lambda: [nn.utils.weight_norm(nn.Conv2D(4, 2, 1)), nn.BatchNorm2D(2)], IMAGES),
    "transposed weight": (
        lambda: [Net(lambda s, x: paddle.matmul(x, s.w, transpose_y=True), w=weight(4, 4)), nn.BatchNorm1D(4)],
        ROWS,
    ),
}


@pytest.mark.parametrize("name", MERGED)
def test_a_batch_norm_is_merged(name, tmp_path):
    make, shape = MERGED[name]
    folded = Folded(nn.Sequential(*make()), shape, tmp_path)
    assert (folded.ops["batch_norm"], folded.ops["elementwise_add"]) == (0, 1)


def norm_of(forward, **parts):
    return Net(forward, a=nn.Conv2D(4, 4, 1), n=nn.BatchNorm2D(4), **parts)


LEFT = {
    "other ops share its layer's weight": lambda: norm_of(lambda s, x: s.n(s.a(x)) + s.a(x * x)),
    "other ops read its layer's result": lambda: norm_of(lambda s, x: s.n(y := s.a(x)) + y),
    "no convolution or matrix product": lambda: norm_of(lambda s, x: s.n(F.relu(s.a(x)))),
    "no convolution": lambda: norm_of(lambda s, x: s.n(s.a(x) + s.b), b=weight(6)),  # along the width
    "not those of the layer": lambda: Net(
        lambda s, x: s.n(s.a(x)), a=nn.Linear(6, 4, bias_attr=False), n=nn.BatchNorm2D(4)
    ),
    "computed at run time": lambda: norm_of(lambda s, x: s.n(F.conv2d(x, s.a.weight * x.mean()))),
}


@pytest.mark.parametrize("reason", LEFT)
def test_a_batch_norm_that_cannot_be_merged_stays_and_is_told(reason, tmp_path):
    folded = Folded(LEFT[reason](), IMAGES, tmp_path)
    assert folded.ops["batch_norm"] == 1
    assert reason in folded.notes


def test_a_quantised_layer_is_left_alone(tmp_path):
    from paddle.nn.quant.quant_layers import QuantizedConv2D

    layer = nn.Sequential(QuantizedConv2D(nn.Conv2D(4, 4, 1, bias_attr=False)), nn.BatchNorm2D(4))
    folded = Folded(layer, IMAGES, tmp_path)
    assert folded.ops["batch_norm"] == 1
    assert sum(count for op_type, count in folded.ops.items() if "quantize" in op_type) == 2
    assert "quantised" in folded.notes


def test_constants_are_computed(tmp_path):
    def forward(s, x):
        positions = paddle.sin(paddle.arange(4, dtype="float32") * 0.5)
        chosen = paddle.arange(4).flip(0)[:2]
        return paddle.gather(x @ s.w.t().tanh() + positions, chosen, 1), s.v * 2

    folded = Folded(Net(forward, w=weight(4, 4), v=weight(3)), ROWS, tmp_path)
    assert not {"sin", "range", "tanh", "transpose2", "flip"} & folded.ops.keys()


def test_constants_that_would_grow_or_copy_the_weights_stay(tmp_path):
    def forward(s, x):
        return x @ s.tied @ s.tied.t() + s.small.tile([200, 1]).sin()[:1] * x, s.tiny.tile([200, 1]) * x[:1]

    folded = Folded(Net(forward, tied=weight(4, 4), small=weight(1, 4), tiny=weight(1, 4)), ROWS, tmp_path)
    assert (folded.ops["transpose2"], folded.ops["tile"], folded.ops["sin"]) == (1, 1, 0)
    assert "other ops share its weight" in folded.notes
    assert "would make the weights larger" in folded.notes


def test_only_ops_that_change_nothing_are_removed(tmp_path):
    def forward(s, x):
        same = F.dropout(paddle.assign(s.a(x)).astype("float64").astype("float32") * 1.0, training=False)
        whole = same.astype("int32").astype("float32")
        return same, paddle.assign(same), whole, F.dropout(x, training=False, mode="downscale_in_infer"), x

    folded = Folded(Net(forward, a=nn.Linear(4, 4)), ROWS, tmp_path)
    assert (folded.ops["cast"], folded.ops["dropout"]) == (2, 1)
    assert (folded.ops["assign"], folded.ops["scale"]) == (0, 5)  # those by which Paddle finds the outputs
    fetched = [[op.reads for op in meshpass.load(path).main.ops[-5:]] for path in (folded.before, folded.after)]
    assert fetched[0] == fetched[1]


def test_a_copy_that_is_changed_later_stays(tmp_path):
    def forward(s, x):
        y = s.a(x)
        copy = paddle.assign(y)
        paddle.assign(x * 3, copy)
        ones = paddle.ones([3, 4])
        doubled = ones * 2
        paddle.assign(x, ones)
        return y + copy, doubled + ones * 5

    assert Folded(Net(forward, a=nn.Linear(4, 4)), ROWS, tmp_path).ops["assign"] >= 2


def test_a_loop_keeps_what_it_reads_and_writes(tmp_path):
    assert Folded(Looping(), [-1, 8], tmp_path).ops["while"] == 1


def test_folding_again_changes_nothing(tmp_path):
    folded = Folded(mobilenet(), [-1, 3, 32, 32], tmp_path)
    run("apply", folded.after, "-p", "fold", "-o", tmp_path / "again/model.pdmodel")
    for name in ("model.pdmodel", "model.pdiparams"):
        assert (tmp_path / "again" / name).read_bytes() == (tmp_path / "after" / name).read_bytes()


def test_without_weights_it_says_what_is_missing(tmp_path):
    saved = save(nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.BatchNorm1D(4)), ROWS, tmp_path / "saved")
    alone = shutil.copy(saved, tmp_path)
    notes = report("apply", alone, "-p", "fold", "-o", tmp_path / "out/model.pdmodel")["notes"]
    assert any("Put the weights beside the program" in note for note in notes)
    types = [op.type for op in meshpass.load(tmp_path / "out/model.pdmodel").main.ops]
    assert ("batch_norm" in types, "dropout" in types) == (True, False)


def test_after_amp_it_names_the_order_that_merges(tmp_path):
    saved = save(nn.Sequential(nn.Conv2D(4, 4, 1), nn.BatchNorm2D(4)), IMAGES, tmp_path)
    notes = report("apply", saved, "-p", "amp:level=o2", "-p", "fold")["notes"]
    assert any("Fold the model before -p amp" in note for note in notes)


def test_a_training_program_is_refused():
    assert "Put -p cut before this pass" in refusal("apply", "example:mlp", "-p", "fold")


@pytest.mark.parametrize("spec", ["amp:level=o2", "cut:outputs=tanh_0.tmp_0+save_infer_model/scale_0*"])
def test_jit_load_finds_the_outputs_in_order_after_any_pass(spec, tmp_path):
    saved = save(Net(lambda s, x: s.a(x.tanh()), a=nn.Linear(4, 2)), ROWS, tmp_path / "saved")
    run("apply", saved, "-p", spec, "-o", tmp_path / "model.pdmodel")
    (holder,) = paddle.jit.load(str(tmp_path / "model"))._program_holder_dict.values()
    expected = [(-1, 4), (-1, 2)] if spec.startswith("cut") else [(-1, 2)]
    assert [tuple(desc.shape()) for desc in holder.output_descs] == expected


def test_amp_then_stores_folded_and_other_weights_in_half(tmp_path):
    saved = save(nn.Sequential(nn.Conv2D(4, 4, 1), nn.BatchNorm2D(4), nn.Conv2D(4, 4, 1)), IMAGES, tmp_path)
    half = meshpass.apply(meshpass.load(saved), ["fold", "amp:level=o2"]).main
    assert [op.type for op in half.ops].count("cast") == 2  # of the input and of the output


def stored(values, dtype="float32"):
    tensor = paddle.create_parameter([len(values)], dtype, default_initializer=nn.initializer.Constant(0))
    tensor.set_value(np.array(values, dtype))
    return tensor


@pytest.mark.paddle3
@pytest.mark.parametrize(
    ("values", "dtype", "compute", "stays"),
    [
        ([0.5, 2.5, -0.5, 1.0], "float32", paddle.round, "round"),
        ([0.6, 2.4, -0.7, 1.0], "float32", paddle.round, None),
        ([0.5, 2.0, -0.5, 1.0], "float32", F.hardshrink, "hard_shrink"),
        ([1.0, 1.0, 0.0, 1.0], "float32", lambda w: paddle.argsort(w, descending=True), "argsort"),
        ([-1.0, 2.0, 3.0, 4.0], "float32", lambda w: paddle.argmax(paddle.log(w), keepdim=True), "arg_max"),
        ([-1.0, 2.0, 3.0, -4.0], "float32", lambda w: w / (w * 0) > 0, None),
        ([2**53 + 1, 1, 2, 3], "int64", lambda w: w.max(keepdim=True), "reduce_max"),
        ([1, 4, 9, 16], "int64", lambda w: paddle.pow(w, 0.5), "pow"),
    ],
)
def test_constants_fold_only_to_what_paddle_computes(values, dtype, compute, stays, tmp_path):
    layer = Net(lambda s, x: (s.a(x), compute(s.w)), a=nn.Linear(4, 2), w=stored(values, dtype))
    layer.eval()
    paddle.jit.save(layer, str(tmp_path / "model"), [InputSpec(ROWS, "float32", "x")])
    before = next(path for path in tmp_path.iterdir() if path.suffix in (".pdmodel", ".json"))
    run("apply", before, "-p", "fold", "-o", after := tmp_path / "after" / before.name)
    x = np.ones((1, 4), "float32")
    np.testing.assert_array_equal(outputs(after, x)[1], outputs(before, x)[1])
    types = {op.type for op in meshpass.load(after).main.ops}
    assert stays in types if stays else types.isdisjoint({"round", "elementwise_div"})


def test_a_double_that_no_attribute_holds_becomes_a_weight(tmp_path):
    layer = Net(lambda s, x: (s.a(x), paddle.full([2], 1e30, "float64") ** 2), a=nn.Linear(4, 2))
    assert Folded(layer, ROWS, tmp_path).ops["pow"] == 0


@pytest.mark.paddle3
def test_a_batch_norm_without_scale_and_bias_is_merged(tmp_path):
    layer = nn.Sequential(nn.Conv2D(4, 4, 1), nn.BatchNorm2D(4, weight_attr=False, bias_attr=False))
    assert Folded(layer, IMAGES, tmp_path).ops["batch_norm"] == 0
