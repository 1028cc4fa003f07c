"""The `rnn` op: layers of LSTM, GRU or simple cells, in one direction or both. Its gradient runs it again."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ...ir import NO_VARIABLE
from ...ir.numbers import Array
from ..call import Call, Kernel, Results, UnsupportedError

State = Sequence[Array]  # the hidden values and, for an LSTM, the cell's
# From the gradient of a step's new state to those of its two projections and, apart from them, of its old state.
Back = Callable[[State], tuple[Array, Array, State]]
Cell = Callable[[Array, Array, State], tuple[State, Back]]


def _sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def _simple(from_input: Array, from_hidden: Array, state: State, *, relu: bool) -> tuple[State, Back]:
    hidden = np.maximum(from_input + from_hidden, 0) if relu else np.tanh(from_input + from_hidden)

    def back(grads: State) -> tuple[Array, Array, State]:
        grad = grads[0] * (hidden > 0 if relu else 1 - hidden**2)
        return grad, grad, [np.zeros_like(hidden)]

    return [hidden], back


def _lstm(from_input: Array, from_hidden: Array, state: State) -> tuple[State, Back]:
    gates = np.split(from_input + from_hidden, 4, -1)
    admit, keep, fresh, show = _sigmoid(gates[0]), _sigmoid(gates[1]), np.tanh(gates[2]), _sigmoid(gates[3])
    cell = keep * state[1] + admit * fresh
    squashed = np.tanh(cell)

    def back(grads: State) -> tuple[Array, Array, State]:
        of_cell = grads[1] + grads[0] * show * (1 - squashed**2)
        of_gates = [
            of_cell * fresh * admit * (1 - admit),
            of_cell * state[1] * keep * (1 - keep),
            of_cell * admit * (1 - fresh**2),
            grads[0] * squashed * show * (1 - show),
        ]
        grad = np.concatenate(of_gates, -1)
        return grad, grad, [np.zeros_like(cell), of_cell * keep]

    return [show * squashed, cell], back


def _gru(from_input: Array, from_hidden: Array, state: State) -> tuple[State, Back]:
    x, h = np.split(from_input, 3, -1), np.split(from_hidden, 3, -1)
    reset, keep = _sigmoid(x[0] + h[0]), _sigmoid(x[1] + h[1])
    fresh = np.tanh(x[2] + reset * h[2])

    def back(grads: State) -> tuple[Array, Array, State]:
        of_fresh = grads[0] * (1 - keep) * (1 - fresh**2)
        of_gates = [of_fresh * h[2] * reset * (1 - reset), grads[0] * (state[0] - fresh) * keep * (1 - keep)]
        of_input, of_hidden = (np.concatenate([*of_gates, last], -1) for last in (of_fresh, of_fresh * reset))
        return of_input, of_hidden, [grads[0] * keep]

    return [keep * state[0] + (1 - keep) * fresh], back


_CELLS: dict[str, Cell] = {
    "LSTM": _lstm,
    "GRU": _gru,
    "RNN_TANH": partial(_simple, relu=False),
    "RNN_RELU": partial(_simple, relu=True),
}


class _Sweep:
    """One layer, run in one direction. Past the end of a sequence its state stays and its output is zero."""

    def __init__(self, call: Call, index: int, x: Array, *, backwards: bool) -> None:
        weights, cell = call.all("WeightList"), _CELLS[call.attr("mode", "RNN_TANH")]
        # The matrices of all sweeps come first, then all biases.
        self.places = [half + 2 * index + i for half in (0, len(weights) // 2) for i in (0, 1)]
        self.for_input, self.for_hidden, input_bias, hidden_bias = (weights[place] for place in self.places)
        lengths = call["SequenceLength"] if call.all("SequenceLength") else np.full(x.shape[1], len(x))
        self.x, self.live = x, (np.arange(len(x))[:, None] < lengths)[..., None]
        self.state: State = [given[index] for given in call.all("PreState")]
        self.out = np.zeros((len(x), *self.state[0].shape), x.dtype)
        self.steps: list[tuple[int, Array, Back]] = []
        projected = x @ self.for_input.T + input_bias
        for time in range(len(x))[:: -1 if backwards else 1]:
            new, back = cell(projected[time], self.state[0] @ self.for_hidden.T + hidden_bias, self.state)
            self.steps.append((time, self.state[0], back))
            self.state = [np.where(self.live[time], *pair) for pair in zip(new, self.state, strict=True)]
            self.out[time] = np.where(self.live[time], new[0], 0)

    def gradients(self, of_out: Array, of_state: State) -> tuple[Array, State, dict[int, Array]]:
        """Those of the input, of the first state, and of the weights by their place in the list."""
        of_input, of_hidden = np.zeros((2, *self.x.shape[:2], len(self.for_input)), self.x.dtype)
        hiddens = np.zeros_like(self.out)
        for time, hidden, back in reversed(self.steps):
            live, hiddens[time] = self.live[time], hidden
            arriving = [np.where(live, grad, 0) for grad in (of_state[0] + of_out[time], *of_state[1:])]
            of_input[time], of_hidden[time], direct = back(arriving)
            earlier = (direct[0] + of_hidden[time] @ self.for_hidden, *direct[1:])
            of_state = [np.where(live, *pair) for pair in zip(earlier, of_state)]
        steps = (0, 1)
        matrices = np.tensordot(of_input, self.x, (steps, steps)), np.tensordot(of_hidden, hiddens, (steps, steps))
        of_weights = dict(zip(self.places, (*matrices, of_input.sum(steps), of_hidden.sum(steps))))
        return of_input @ self.for_input, of_state, of_weights


def _run(call: Call) -> tuple[Array, list[_Sweep]]:
    x, layers = call["Input"], call.attr("num_layers", 1)
    if layers > 1 and call.attr("dropout_prob", 0.0) and not call.attr("is_test", False):
        raise UnsupportedError("dropout_prob")
    directions = (False, True) if call.attr("is_bidirec", False) else (False,)
    if len(call.all("WeightList")) != 4 * layers * len(directions):
        raise UnsupportedError("a WeightList that lacks biases")
    sweeps: list[_Sweep] = []
    for _ in range(layers):
        for backwards in directions:
            sweeps.append(_Sweep(call, len(sweeps), x, backwards=backwards))
        x = np.concatenate([sweep.out for sweep in sweeps[-len(directions) :]], -1)
    return x, sweeps


def _stacked(states: Sequence[State]) -> list[Array]:
    return [np.stack(parts) for parts in zip(*states)]


def _rnn(call: Call) -> Results:
    out, sweeps = _run(call)
    scratch = dict.fromkeys(("Reserve", "DropoutState"), np.zeros(0, np.uint8))
    return {"Out": out, "State": _stacked([sweep.state for sweep in sweeps]), **scratch}


def _last_state_grads(call: Call) -> list[Array]:
    grads = [np.zeros_like(state) for state in call.all("PreState")]
    places = [i for i, name in enumerate(call.op.inputs.get("State@GRAD", ())) if name != NO_VARIABLE]
    for place, grad in zip(places, call.all("State@GRAD")):
        grads[place] = grad
    return grads


def _rnn_grad(call: Call) -> Results:
    out, sweeps = _run(call)
    grad, of_last = call["Out@GRAD"] if call.all("Out@GRAD") else np.zeros_like(out), _last_state_grads(call)
    directions = len(sweeps) // call.attr("num_layers", 1)
    of_first: dict[int, State] = {}
    of_weights: dict[int, Array] = {}
    for first in reversed(range(0, len(sweeps), directions)):
        of_inputs = []
        for index, part in enumerate(np.split(grad, directions, -1), first):
            of_input, of_first[index], own = sweeps[index].gradients(part, [state[index] for state in of_last])
            of_inputs.append(of_input)
            of_weights |= own
        grad = np.sum(of_inputs, 0)
    return {
        "Input@GRAD": grad,
        "PreState@GRAD": _stacked([of_first[index] for index in sorted(of_first)]),
        "WeightList@GRAD": [of_weights[place] for place in sorted(of_weights)],
    }


KERNELS = {"rnn": Kernel(_rnn, _rnn_grad)}
