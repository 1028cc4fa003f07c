"""Products of matrices."""

from math import prod
from string import ascii_letters

import numpy as np

from ...ir.numbers import Array
from ..call import Call, Kernel, Results, UnsupportedError
from .operands import summed_to


def _product(x: Array, y: Array) -> Array:
    if x.ndim > 2 and y.ndim == 2:  # one large product is faster than many small ones
        return np.asarray(_rows(x) @ y).reshape(*x.shape[:-1], y.shape[1])
    return np.asarray(x @ y)


def _rows(x: Array) -> Array:
    return x.reshape(prod(x.shape[:-1]), x.shape[-1])


def _flipped(x: Array, flips: bool = True) -> Array:
    return x.swapaxes(-1, -2) if flips else x


def _matrices(call: Call) -> tuple[Array, Array, bool, bool]:
    """X and Y as they are multiplied, and whether each has been transposed. A vector never is."""
    x, y = call["X"], call["Y"]
    old = call.op.type in ("matmul", "matmul_grad")
    flips_x, flips_y = (call.attr(name) for name in (("transpose_X", "transpose_Y") if old else ("trans_x", "trans_y")))
    if old and ((flips_x and x.ndim == 1) or (flips_y and y.ndim == 1)):
        raise UnsupportedError("a transposed vector")
    flips_x, flips_y = bool(flips_x) and x.ndim > 1, bool(flips_y) and y.ndim > 1
    return _flipped(x, flips_x), _flipped(y, flips_y), flips_x, flips_y


def _times_alpha(call: Call, value: Array) -> Array:
    alpha = call.attr("alpha", 1.0)
    return value if alpha == 1 else value * alpha


def _matmul(call: Call) -> Results:
    x, y, _, _ = _matrices(call)
    return {"Out": _times_alpha(call, _product(x, y))}


def _matmul_grad(call: Call) -> Results:
    x, y, flips_x, flips_y = _matrices(call)
    upstream = _times_alpha(call, call["Out@GRAD"])
    if y.ndim == 1:
        y, upstream = y[:, None], upstream[..., None]
    if x.ndim == 1:
        x, upstream = x[None], upstream[..., None, :]
    results = {}
    if call.wants("X@GRAD"):
        of_x = summed_to(_product(upstream, _flipped(y)), x.shape)
        results["X@GRAD"] = _flipped(of_x, flips_x).reshape(call["X"].shape)
    if call.wants("Y@GRAD"):
        of_y = _rows(x).T @ _rows(upstream) if y.ndim == 2 else summed_to(_flipped(x) @ upstream, y.shape)
        results["Y@GRAD"] = _flipped(of_y, flips_y).reshape(call["Y"].shape)
    return results


def _flat(call: Call, slot: str) -> Array:
    value = call[slot]
    return value.reshape(prod(value.shape[: call.attr(f"{slot.lower()}_num_col_dims", 1)]), -1)


def _mul(call: Call) -> Results:
    shape = call["X"].shape[: call.attr("x_num_col_dims", 1)] + call["Y"].shape[call.attr("y_num_col_dims", 1) :]
    return {"Out": (_flat(call, "X") @ _flat(call, "Y")).reshape(shape)}


def _mul_grad(call: Call) -> Results:
    x, y = _flat(call, "X"), _flat(call, "Y")
    upstream = call["Out@GRAD"].reshape(len(x), -1)
    return {"X@GRAD": (upstream @ y.T).reshape(call["X"].shape), "Y@GRAD": (x.T @ upstream).reshape(call["Y"].shape)}


def _addmm(call: Call) -> Results:
    return {"Out": call.attr("Beta", 1.0) * call["Input"] + call.attr("Alpha", 1.0) * (call["X"] @ call["Y"])}


def _addmm_grad(call: Call) -> Results:
    scaled = call["Out@GRAD"] * call.attr("Alpha", 1.0)
    return {
        "Input@GRAD": summed_to(call["Out@GRAD"] * call.attr("Beta", 1.0), call["Input"].shape),
        "X@GRAD": scaled @ call["Y"].T,
        "Y@GRAD": call["X"].T @ scaled,
    }


def _dot_grad(call: Call) -> Results:
    upstream = call["Out@GRAD"].reshape(*call["X"].shape[:-1], 1)
    return {"X@GRAD": upstream * call["Y"], "Y@GRAD": upstream * call["X"]}


def _bilinear(call: Call) -> Results:
    product, bias = np.einsum("bi,oij,bj->bo", call["X"], call["Weight"], call["Y"]), call.get("Bias")
    return {"Out": product if bias is None else product + bias}


def _bilinear_grad(call: Call) -> Results:
    x, y, weight, upstream = call["X"], call["Y"], call["Weight"], call["Out@GRAD"]
    return {
        "X@GRAD": np.einsum("bo,oij,bj->bi", upstream, weight, y),
        "Y@GRAD": np.einsum("bo,oij,bi->bj", upstream, weight, x),
        "Weight@GRAD": np.einsum("bo,bi,bj->oij", upstream, x, y),
        "Bias@GRAD": upstream.sum(0, keepdims=True),
    }


def _operands(call: Call) -> list[Array]:
    return call.all("Operands") or call.all("InnerCache")


def _labels(call: Call) -> tuple[list[str], str]:
    """A letter for each dimension of each operand, and of the result."""
    equation = call.attr("equation")
    left, arrow, result = equation.partition("->")
    if not arrow:
        raise UnsupportedError("an equation that has no ->")
    terms = left.split(",")
    hidden = [x.ndim - len(term.replace("...", "")) for term, x in zip(terms, _operands(call))]
    spare = "".join(letter for letter in ascii_letters if letter not in equation)[: max(hidden)]
    named = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden)]
    return named, result.replace("...", spare)


def _einsum(call: Call) -> Results:
    operands, (terms, result) = _operands(call), _labels(call)
    out = np.einsum(f"{','.join(terms)}->{result}", *operands, optimize=True)
    # The gradient op gets the operands from InnerCache. Paddle keeps them there rearranged, which we need not.
    return {"Out": out, "XShape": operands, "InnerCache": operands}


def _einsum_grad(call: Call) -> Results:
    operands, (terms, result) = _operands(call), _labels(call)
    if any(len(set(term)) < len(term) for term in terms):
        raise UnsupportedError("a diagonal in its equation")
    gradients = []
    for i, (term, operand) in enumerate(zip(terms, operands)):
        # The ones supply each dimension that only this operand has.
        factors = [*operands[:i], np.ones_like(operand), *operands[i + 1 :]]
        whole = np.einsum(f"{result},{','.join(terms)}->{term}", call["Out@GRAD"], *factors, optimize=True)
        gradients.append(summed_to(whole, operand.shape))
    return {"Operands@GRAD": gradients}


KERNELS = {
    "bmm matmul matmul_v2": Kernel(_matmul, _matmul_grad),
    "mul": Kernel(_mul, _mul_grad),
    "addmm": Kernel(_addmm, _addmm_grad),
    "dot": Kernel(lambda call: {"Out": (call["X"] * call["Y"]).sum(-1)}, _dot_grad),
    "bilinear_tensor_product": Kernel(_bilinear, _bilinear_grad),
    "einsum": Kernel(_einsum, _einsum_grad),
}
