import shutil

import numpy as np
import pytest

from support import descs, half
from support.compare import assert_trains_alike
from support.descs import JobFault, Kind, new_op

CODES = {"float16": Kind.FP16, "bfloat16": Kind.BF16}


def with_half_matmuls(serial, folder, code, slots=("X", "Y", "Out")):
    """A copy of the program in which these slots of each forward matmul are half."""
    shutil.copytree(serial, folder, dirs_exist_ok=True)
    main = descs.load(folder / "main.pdmodel")
    block, ops = main.blocks[0], []
    variables = descs.visible_variables(main, block)
    for op in block.ops:
        after = []
        for slot in [*op.inputs, *op.outputs]:
            if op.type == "matmul_v2" and slot.parameter in slots:
                wide = slot.arguments[0]
                narrow = block.vars.add(name=f"{wide}.half{len(block.vars)}", type=variables[wide].type)
                descs.tensor_of(narrow).data_type = code
                slot.arguments[0] = narrow.name
                if slot.parameter == "Out":
                    after = [new_op("cast", {"X": [narrow.name]}, {"Out": [wide]}, in_dtype=code, out_dtype=Kind.FP32)]
                else:
                    ops += [new_op("cast", {"X": [wide]}, {"Out": [narrow.name]}, in_dtype=Kind.FP32, out_dtype=code)]
        ops += [op, *after]
    descs.replace_ops(block, ops)
    (folder / "main.pdmodel").write_bytes(main.SerializeToString())
    return folder


@pytest.mark.parametrize("precision", CODES)
def test_half_values_are_really_rounded(model, tmp_path, precision):
    job = with_half_matmuls(model("gpt"), tmp_path, CODES[precision])
    (rank,) = assert_trains_alike(model("gpt"), job, precision).ranks
    for op in rank.main.blocks[0].ops:
        if op.type == "matmul_v2":
            product = rank[descs.outputs(op)["Out"][0]]
            np.testing.assert_array_equal(product, half.rounded(product, precision))
    with pytest.raises(AssertionError, match="trains differently"):
        assert_trains_alike(model("gpt"), job, "float32")


def test_mixed_operands_are_rejected(model, tmp_path):
    job = with_half_matmuls(model("line"), tmp_path, Kind.FP16, slots=("X", "Out"))
    with pytest.raises(JobFault, match="mixed dtypes"):
        assert_trains_alike(model("line"), job, "float16")


def test_a_cast_must_match_its_variables(model, tmp_path):
    main = descs.load(with_half_matmuls(model("line"), tmp_path, Kind.FP16) / "main.pdmodel")
    descs.set_attribute(next(op for op in main.blocks[0].ops if op.type == "cast"), "out_dtype", Kind.BF16)
    with pytest.raises(JobFault, match="out_dtype is bfloat16, but Out is declared float16"):
        half.emulated(main)


def test_rounding_keeps_each_formats_precision_and_range():
    assert half.rounded([1 + 2**-10, 1 + 2**-12, 7e4], "float16").tolist() == [1 + 2**-10, 1, np.inf]
    assert half.rounded([1 + 2**-7, 1 + 2**-9, 2.0**100], "bfloat16").tolist() == [1 + 2**-7, 1, 2.0**100]
