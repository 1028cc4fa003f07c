import pytest

from meshpass.diffing import op_text, variable_text
from meshpass.ir import Layout, Var, VarKind, make_op
from meshpass.text import printable
from support.sketch import annotated, op, tensor


@pytest.mark.parametrize(
    ("made", "text"),
    [
        (
            op("matmul_v2", "out", "a", "w", [], trans_x=False, trans_y=True, use_mkldnn=True, Scale_x=1.0),
            "out = matmul_v2(X=a, Y=w, trans_y=True)",
        ),
        (op("cast", "b", "a", in_dtype=5, out_dtype=4), "b = cast(X=a, in_dtype=float32, out_dtype=float16)"),
        (op("fill", "a", value=0.10000000149011612, str_value="0.1", op_callstack=["f.py"]), "a = fill(value=0.1)"),
        (op("fill", "a", value=0.0, str_value="2"), "a = fill(str_value='2', value=0.0)"),
        (op("scale", "b", "a", bias=0.0, bias_after_scale=False), "b = scale(X=a, bias=0.0, bias_after_scale=False)"),
        (op("sum", "s", list("abcdefgh")), "s = sum(X=[a, b, c, ...5 more])"),
        (make_op("barrier", {}, {}, 0), "barrier()"),
    ],
)
def test_op_text(made, text):
    assert op_text(made) == text


@pytest.mark.parametrize(
    ("var", "text"),
    [
        (annotated(tensor("a"), 0, -1), "a: float32[-1, 16] {dp, -}"),
        (annotated(tensor("a"), 5, -1), "a: float32[-1, 16] {5, -}"),
        (tensor("w", shape=(4,), persistable=True, layout=Layout(("mp",))), "w: float32[4] {mp} persistable"),
        (Var("scope", kind=VarKind.STEP_SCOPES), "scope: step_scopes"),
    ],
)
def test_variable_text(var, text):
    assert variable_text(var) == text


def test_printable_escapes_only_what_a_terminal_would_act_on():
    assert printable("a\x1b[2J\n\x9b\u202e\udcff 权重 [red]") == "a\\x1b[2J\\n\\x9b\\u202e\\udcff 权重 [red]"
