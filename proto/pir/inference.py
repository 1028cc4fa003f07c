"""What Paddle 2.6's loaders expect of a translated inference model."""

from meshpass.errors import MeshpassError
from meshpass.ir import Op, Var, VarKind, build
from meshpass.ir.attrs import FROM_PADDLE3, PADDLE3_ONLY

from .graph import PirOp
from .state import FETCH
from .table import DIFFERENT_AT_TIES, NOT_IN_PADDLE2, TRANSLATIONS, translation_of

FEED = "feed"
_MORE_SLOTS = {"repeat_interleave": ["RepeatsTensor"]}  # for which PIR has another op


def inference_ops(variables: dict[str, Var], ops: dict[PirOp, Op], fetches: list[str]) -> list[Op]:
    """It lists its inputs and outputs in ops. This declares the two variables that those use."""
    if taken := variables.keys() & {FEED, FETCH}:
        raise MeshpassError(f"a value has the name {min(taken)}, which ProgramDesc reserves. Give it another")
    fed = [name for name, var in variables.items() if var.is_feed]
    variables[FEED] = Var(FEED, persistable=True, kind=VarKind.FEED_MINIBATCH)
    variables[FETCH] = Var(FETCH, persistable=True, kind=VarKind.FETCH_LIST)
    feeds = [build.feed(FEED, name, i) for i, name in enumerate(fed)]
    return [
        *reversed(feeds),  # paddle.jit.load takes its arguments in the reverse order of these ops
        *(_loadable(node, op) for node, op in ops.items()),
        *(build.fetch(FETCH, name, i) for i, name in enumerate(fetches)),
    ]


def _loadable(node: PirOp, op: Op) -> Op:
    """paddle.jit.load makes each op's gradient op, for which even an unused slot must be there."""
    if translation_of(node.type) is None:  # a gradient op
        return op
    rules = (rule for row in TRANSLATIONS.values() if row.type == op.type for rule in row.operands)
    slots = [slot for rule in rules for slot in (rule.slot, rule.list_slot) if slot]
    unused = {slot: () for slot in slots + _MORE_SLOTS.get(op.type, []) if slot not in op.inputs}
    op = op.replace(inputs=op.inputs | unused)
    if op.type in ("batch_norm", "layer_norm") and round(op.attr("epsilon", 0), 9) > 0.001:
        return op.with_attrs({PADDLE3_ONLY: "an epsilon above 0.001"})
    if op.type in DIFFERENT_AT_TIES:
        return op.with_attrs({FROM_PADDLE3: True})
    return op.with_attrs({PADDLE3_ONLY: True}) if op.type in NOT_IN_PADDLE2 else op
