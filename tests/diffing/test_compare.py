import json

from meshpass.diffing import FieldChange, compare
from meshpass.ir import DType, Origin, make_op
from support.sketch import annotated, changed, diff_of, inserted, op, program, runs, tensor

MATMUL, RELU, MEAN = op("matmul_v2", "a", "x", "w"), op("relu", "b", "a"), op("mean", "loss", "b")
UPDATE = op("sgd", "w", "w", "loss")
MODEL = program([MATMUL, RELU, MEAN, UPDATE])


def outline(diff):
    return [(change.kind, change.op.type) for change in diff.changes]


def test_bookkeeping_is_no_change():
    noted = {"op_callstack": ["f.py"], "op_namescope": "/a/", "op_role_var": ["w", "g"], "meshpass.mesh_axes": "dp"}
    assert not diff_of(MODEL, program([changed(made.with_attrs(noted)) for made in MODEL.ops]))


def test_sub_block_numbers_are_no_change():
    assert not diff_of(program([runs(1), runs(2)], [RELU], [MEAN]), program([runs(2), runs(1)], [MEAN], [RELU]))


def test_nan_equals_itself():
    assert not diff_of(*(program([op("fill_constant", "a", value=float("nan"))]) for _ in range(2)))


def test_a_redirected_input_is_a_change_with_its_pass():
    cast = inserted(op("cast", "x.half", "x"))
    diff = diff_of(MODEL, program([cast, changed(op("matmul_v2", "a", "x.half", "w")), RELU, MEAN, UPDATE]))
    assert outline(diff) == [("inserted", "cast"), ("changed", "matmul_v2")]
    assert diff.changes[1].edits == (FieldChange("input", "X"),)
    assert diff.changes[1].origins == [Origin("amp", "runs in half")]


def test_a_new_type_with_a_redirected_output_is_one_changed_op():
    ops = [op("c_matmul", "a.partial", "x", "w"), inserted(op("all_reduce", "a", "a.partial")), RELU, MEAN, UPDATE]
    diff = diff_of(MODEL, program(ops))
    assert outline(diff) == [("changed", "c_matmul"), ("inserted", "all_reduce")]
    assert diff.changes[0].edits == (FieldChange("type"), FieldChange("output", "Out"))


def test_a_replayed_copy_never_stands_for_the_original():
    diff = diff_of(MODEL, program([MATMUL, inserted(RELU), MEAN, UPDATE]))
    assert outline(diff) == [("removed", "relu"), ("inserted", "relu")]


def test_another_parameter_is_not_a_renaming():
    diff = diff_of(program([MATMUL]), program([op("matmul_v2", "a", "x", "w2")]))
    assert [change.edits for change in diff.changes] == [(FieldChange("input", "Y"),)]


def test_swapped_operands_are_not_a_renaming():
    start = [MATMUL, RELU]
    diff = diff_of(program([*start, op("sub", "c", "a", "b")]), program([*start, op("sub", "c", "b", "a")]))
    assert outline(diff) == [("changed", "sub")]


def test_a_layer_that_shifts_all_numbers_is_only_inserted():
    def layers(*weights):
        ops = [op("scale", "t0", "x")]
        for i, weight in enumerate(weights):
            ops += [op("matmul_v2", f"m{i}", f"t{i}", weight), op("relu", f"t{i + 1}", f"m{i}")]
        return program(ops)

    diff = diff_of(layers("w1", "w2", "w3", "w4"), layers("w1", "w9", "w2", "w3", "w4"))
    assert outline(diff) == [("inserted", "matmul_v2"), ("inserted", "relu"), ("changed", "matmul_v2")]
    assert [change.kind for change in diff.variables] == ["inserted"] * 3


def test_only_the_op_that_left_its_place_is_moved():
    constant = op("fill_constant", "c")
    diff = diff_of(program([constant, *MODEL.ops]), program([*MODEL.ops, constant]))
    assert outline(diff) == [("moved", "fill_constant")]


def test_an_op_moved_into_inserted_blocks_takes_their_passes():
    outer, inner = inserted(runs(1), "merge", "every 2nd step"), inserted(runs(2), "amp", "if finite")
    update = changed(op("sgd", "w", "w", "loss.merged"), "merge", "reads the sum")
    diff = diff_of(MODEL, program([MATMUL, RELU, MEAN, outer], [inner], [update]))
    last = diff.to_json()["changes"][-1]
    assert last == {
        "kind": "moved",
        "type": "sgd",
        "program": "main",
        "block": 2,
        "role": "forward",
        "op": "w = sgd(X=w, Y=loss.merged)",
        "before": "w = sgd(X=w, Y=loss)",
        "edits": [{"part": "input", "name": "Y"}],
        "pass": "amp",
        "reason": "if finite",
    }
    assert {name: dict(tally.kinds) for name, tally in diff.by_pass().items()} == {
        "merge": {"inserted": 1, "moved": 1, "changed": 1},
        "amp": {"inserted": 1, "moved": 1},
    }


def test_the_update_that_a_rank_keeps_pairs_with_its_own_original():
    before = program([op("clip", f"g{i}", f"g{i}") for i in range(3)])
    after = program([op("clip", "g1.merged", "g1.merged")], declare=[tensor(f"g{i}") for i in range(3)])
    diff = diff_of(before, after, explain_removed=lambda gone: Origin("sharding", f"not ours: {gone.writes[0]}"))
    reasons = [change.origins[0].reason for change in diff.changes if change.kind == "removed"]
    assert reasons == ["not ours: g0", "not ours: g2"]


def test_only_passes_since_the_first_program_are_named():
    first = changed(MATMUL)
    second = changed(first.with_attrs({"trans_y": True}), "other", "why")
    assert diff_of(program([first]), program([second])).changes[0].origins == [Origin("other", "why")]


def test_a_missing_startup_is_empty():
    diff = compare({"main": MODEL}, {"main": MODEL, "startup": program([op("fill_constant", "w")])})
    assert [(change.kind, change.program) for change in diff.changes] == [("inserted", "startup")]


def test_variable_changes():
    declare = [tensor("a", DType.FLOAT16, (8,)), annotated(tensor("b"), 0, -1), tensor("loss", persistable=True)]
    diff = diff_of(program(MODEL.ops, declare=[tensor("old", shape=())]), program(MODEL.ops, declare=declare))
    assert diff
    assert not diff.changes
    assert [(change.kind, change.var.name, change.edits) for change in diff.variables] == [
        ("changed", "a", ("dtype", "shape")),
        ("changed", "b", ("mapping",)),
        ("changed", "loss", ("persistable",)),
        ("removed", "old", ()),
    ]


def test_blocks_that_loop_dangle_or_never_run_are_counted_once():
    odd = program([runs(1), runs(1), runs(7)], [runs(0), runs(1)], [RELU])
    assert len(diff_of(program([]), odd).changes) == 6
    assert not diff_of(odd, odd)


def test_deep_nesting():
    deep = program(*([runs(block + 1)] for block in range(1500)), [RELU])
    assert diff_of(program([]), deep).changes[-1].depth == 1500


def test_json_is_valid_utf8_whatever_the_names():
    diff = diff_of(program([]), program([make_op("a\udcff", {}, {"Out": "b\udcff"}, 0)]))
    assert json.loads(json.dumps(diff.to_json(), ensure_ascii=False).encode())["changes"][0]["type"] == "a\\udcff"
