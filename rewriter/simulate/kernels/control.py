"""Counters, copies, and the ops that join the branches of a condition."""

from ..call import Call, Kernel, Results


def _increment(call: Call) -> Results:
    x = call["X"]
    return {"Out": x + x.dtype.type(call.attr("step", 1.0))}


def _branch(call: Call, count: int) -> int:
    chosen = int(call["Mask"].item())
    if not 0 <= chosen < count:
        raise ValueError(f"there is no branch {chosen} among {count}")
    return chosen


def _select_input(call: Call) -> Results:
    branches = call.all("X")
    return {"Out": branches[_branch(call, len(branches))]}


def _select_output(call: Call) -> Results:
    count = len(call.op.outputs["Out"])
    chosen = _branch(call, count)
    return {"Out": [call["X"] if i == chosen else None for i in range(count)]}


KERNELS = {
    "assign memcpy share_data": Kernel(lambda call: {"Out": call["X"]}),
    "increment": Kernel(_increment),
    "select_input": Kernel(_select_input),
    "select_output": Kernel(_select_output),
}
