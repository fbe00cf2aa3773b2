"""Arrays of NumPy or of torch, so that one engine runs on a GPU and also without torch.

Both libraries share operators and most functions. These are the steps that they spell apart.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from segrely.core.image.volume import Array

AnyArray = Any
# A `torch.device`, or `NUMPY`, which is what NumPy's arrays give as theirs.
Device = Any
NUMPY = "cpu"


def is_numpy(array: AnyArray) -> bool:
    """Whether it is NumPy's, and not a tensor."""
    return isinstance(array, np.ndarray | np.generic)


def is_on_gpu(array: AnyArray) -> bool:
    """Whether it is a tensor on a GPU."""
    return not is_numpy(array) and array.is_cuda


def library_of(array: AnyArray) -> Any:
    """The module `numpy` or `torch`."""
    return np if is_numpy(array) else sys.modules["torch"]


def on_device(array: Array, device: Device) -> AnyArray:
    """Put NumPy's array on that device."""
    return array if isinstance(device, str) else sys.modules["torch"].from_numpy(array).to(device)


def as_numpy(array: AnyArray) -> Array:
    """The values on the host."""
    return np.asarray(array if is_numpy(array) else array.cpu().numpy())


def zeros(shape: Sequence[int], like: AnyArray, dtype: str = "float32") -> AnyArray:
    """Zeros on the device of `like`."""
    if is_numpy(like):
        return np.zeros(shape, dtype)
    return like.new_zeros(shape, dtype=getattr(library_of(like), dtype))


def empty(shape: Sequence[int], like: AnyArray, dtype: str = "float32") -> AnyArray:
    """An array on the device of `like`, which is still to be filled."""
    if is_numpy(like):
        return np.empty(shape, dtype)
    return like.new_empty(shape, dtype=getattr(library_of(like), dtype))


def as_type(array: AnyArray, dtype: str, *, copy: bool = False) -> AnyArray:
    """The values in that data type."""
    if is_numpy(array):
        return array.astype(dtype, order="C", copy=copy)
    return array.to(getattr(library_of(array), dtype), copy=copy)


def contiguous(array: AnyArray) -> AnyArray:
    """The array in one piece of memory, with its last axis the fastest."""
    return np.ascontiguousarray(array) if is_numpy(array) else array.contiguous()


def permuted(array: AnyArray, order: Sequence[int]) -> AnyArray:
    """A view with the axes in that order."""
    return array.transpose(order) if is_numpy(array) else array.permute(order)


def padded(array: AnyArray, amounts: Sequence[tuple[int, int]]) -> AnyArray:
    """A copy with so many zeros before and after each axis but the first."""
    if is_numpy(array):
        return np.pad(array, [(0, 0), *amounts])
    return library_of(array).nn.functional.pad(array, [n for pair in amounts[::-1] for n in pair])


def sigmoid(logits: AnyArray) -> AnyArray:
    """The logistic function of each value."""
    return special.expit(logits) if is_numpy(logits) else logits.sigmoid()


def softmax(logits: AnyArray) -> AnyArray:
    """The softmax along the first axis."""
    return special.softmax(logits, axis=0) if is_numpy(logits) else logits.softmax(0)


def add_scaled(total: AnyArray, term: AnyArray, factor: float) -> None:
    """Add `factor` times `term` in place."""
    if is_numpy(total):
        total += factor * term
    else:
        total.add_(term, alpha=factor)


def add_product(total: AnyArray, first: AnyArray, second: AnyArray, factor: float = 1) -> None:
    """Add `factor` times the product of two arrays in place."""
    if is_numpy(total):
        total += factor * first * second
    else:
        total.addcmul_(first, second, value=factor)


def looked_up(table: AnyArray, places: AnyArray) -> AnyArray:
    """The table's entry at each place."""
    if is_numpy(table):
        return table.take(places)
    return table.index_select(0, places.view(-1)).view(places.shape)


def put(vector: AnyArray, places: AnyArray, values: AnyArray) -> None:
    """Write the values to those places."""
    if is_numpy(vector):
        vector[places] = values
    else:
        vector.index_copy_(0, places, values)
