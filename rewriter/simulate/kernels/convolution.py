"""Convolutions of any rank. A transposed one is a plain one's gradient for its input."""

from collections.abc import Iterable
from itertools import product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...ir import Shape
from ...ir.numbers import Array
from ..call import Call, Kernel, Results, UnsupportedError
from .images import as_stored, image, paddings


def _cut(value: Array, spatial: Iterable[slice | int]) -> Array:
    """A view, indexed from dimension 2 on."""
    return value[(slice(None), slice(None), *spatial)]


class _Convolution:
    """The map from a fine image to a coarse one, as a product of matrices for each group."""

    def __init__(self, call: Call) -> None:
        for slot in ("Bias", "ResidualData"):
            if call.all(slot):
                raise UnsupportedError(slot)
        if call.attr("fuse_relu_before_depthwise_conv", False):
            raise UnsupportedError("fuse_relu_before_depthwise_conv")
        self.filter, self.groups = call["Filter"], call.attr("groups", 1)
        self.window = self.filter.shape[2:]
        ones = (1,) * len(self.window)
        self.strides = call.attr("strides", ones)
        self.dilations = ones if call.attr("padding_algorithm") == "SAME" else call.attr("dilations", ones)
        self.spans = [(size - 1) * gap + 1 for size, gap in zip(self.window, self.dilations, strict=True)]
        self.pads = paddings(call, image(call, "Input").shape[2:], self.window, self.strides)
        self.matrices = self.filter.reshape(self.groups, len(self.filter) // self.groups, -1)

    def coarsen(self, fine: Array) -> Array:
        patches = self._patches(fine)
        coarse: Array = self.matrices @ patches.reshape(len(fine), self.groups, self.matrices.shape[2], -1)
        return coarse.reshape(len(fine), len(self.filter), *patches.shape[-len(self.window) :])

    def refine(self, coarse: Array, space: Shape) -> Array:
        batch, counts = len(coarse), coarse.shape[2:]
        patches = (self.matrices.swapaxes(1, 2) @ self._grouped(coarse)).reshape(batch, -1, *self.window, *counts)
        fine = np.zeros((*patches.shape[:2], *(size + sum(pad) for size, pad in zip(space, self.pads))), patches.dtype)
        for offsets in product(*map(range, self.window)):
            each = zip(offsets, self.dilations, counts, self.strides)
            reached = [slice(at * gap, at * gap + count * stride, stride) for at, gap, count, stride in each]
            _cut(fine, reached)[...] += _cut(patches, offsets)
        return _cut(fine, (slice(before, before + size) for size, (before, _) in zip(space, self.pads)))

    def filter_gradient(self, fine: Array, coarse: Array) -> Array:
        patches = self._patches(fine).reshape(len(fine), self.groups, self.matrices.shape[2], -1)
        gradient: Array = (self._grouped(coarse) @ patches.swapaxes(2, 3)).sum(0)
        return gradient.reshape(self.filter.shape)

    def _grouped(self, coarse: Array) -> Array:
        return coarse.reshape(len(coarse), self.groups, self.matrices.shape[1], -1)

    def _patches(self, fine: Array) -> Array:
        """Of shape (batch, channels, *window, *positions)."""
        if fine.shape[1] != self.filter.shape[1] * self.groups:
            raise ValueError(f"{fine.shape[1]} channels meet a filter of shape {self.filter.shape}")
        count = len(self.window)
        space = tuple(range(2, 2 + count))
        padded = np.pad(fine, [(0, 0), (0, 0), *self.pads])
        views: Array = sliding_window_view(padded, tuple(self.spans), space)
        views = _cut(views, (slice(None, None, step) for step in (*self.strides, *self.dilations)))
        return np.moveaxis(views, space, range(-count, 0))


def _plain(call: Call) -> Results:
    return {"Output": as_stored(call, _Convolution(call).coarsen(image(call, "Input")))}


def _plain_grad(call: Call) -> Results:
    convolution, x, grad = _Convolution(call), image(call, "Input"), image(call, "Output@GRAD")
    return {
        "Input@GRAD": as_stored(call, convolution.refine(grad, x.shape[2:])) if call.wants("Input@GRAD") else None,
        "Filter@GRAD": convolution.filter_gradient(x, grad) if call.wants("Filter@GRAD") else None,
    }


def _transposed(call: Call) -> Results:
    convolution, x = _Convolution(call), image(call, "Input")
    extras = call.attr("output_padding", ()) or (0,) * (x.ndim - 2)
    each = zip(x.shape[2:], convolution.strides, convolution.pads, convolution.spans, extras, strict=True)
    grown = tuple((size - 1) * stride - sum(pad) + span + extra for size, stride, pad, span, extra in each)
    return {"Output": as_stored(call, convolution.refine(x, call.attr("output_size", ()) or grown))}


def _transposed_grad(call: Call) -> Results:
    convolution, x, grad = _Convolution(call), image(call, "Input"), image(call, "Output@GRAD")
    return {
        "Input@GRAD": as_stored(call, convolution.coarsen(grad)) if call.wants("Input@GRAD") else None,
        "Filter@GRAD": convolution.filter_gradient(grad, x) if call.wants("Filter@GRAD") else None,
    }


KERNELS = {
    "conv2d conv3d depthwise_conv2d": Kernel(_plain, _plain_grad),
    "conv2d_transpose conv3d_transpose depthwise_conv2d_transpose": Kernel(_transposed, _transposed_grad),
}
