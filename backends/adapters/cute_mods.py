"""Translates a `mask_mod` or a `score_mod` of the gallery into the form that flash-attn 4 compiles.

The function itself is run while the kernel is traced, on the CuTe DSL's numbers in place of torch's. The tensors that
it has captured become the call's `aux_tensors`.
"""

import hashlib
import types
from typing import Any

from torch import Tensor


class ScoreAndSlope:
    """A value that depends on the score, with its derivative, which flash-attn 4 asks for as a second function."""

    def __init__(self, value: Any, slope: Any) -> None:
        self.value = value
        self.slope = slope

    def __add__(self, other: Any) -> "ScoreAndSlope":
        return ScoreAndSlope(self.value + other, self.slope)

    def __mul__(self, other: Any) -> "ScoreAndSlope":
        return ScoreAndSlope(self.value * other, self.slope * other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> "ScoreAndSlope":
        return ScoreAndSlope(self.value / other, self.slope / other)

    def tanh(self) -> "ScoreAndSlope":
        from cutlass import Float32, cute

        value = Float32(cute.math.tanh(self.value, fastmath=True))
        return ScoreAndSlope(value, self.slope * (1.0 - value * value))


def _on_aux_tensors(function: Any, aux: list[Tensor]) -> Any:
    """Adds the function's tensors to `aux`. Gives what makes a copy of it that reads the kernel's instead."""
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    first = len(aux)
    assert all(isinstance(x, Tensor) for x in captured)
    for x in captured:
        x.__leading_dim__ = -1  # or it could not tell, where both axes have one element
        aux.append(x)
    count = len(captured)

    def reading(aux_tensors: Any) -> Any:
        cells = tuple(types.CellType(aux_tensors[first + n]) for n in range(count))
        return types.FunctionType(function.__code__, function.__globals__, closure=cells)

    return reading


def _each_lane(function: Any, dtype: Any, *vectors: Any) -> Any:
    from cutlass import cute

    lanes = cute.size(vectors[0].shape)
    results = cute.make_rmem_tensor(lanes, dtype)
    for lane in range(lanes):
        results[lane] = function(*(vector[lane] for vector in vectors))
    return results.load()


def _known_as(translated: Any, *functions: Any) -> Any:
    """flash-attn 4 finds a compiled kernel by this hash. Its own would be the same for every translation."""
    code = [each and (each.__qualname__, each.__code__.co_code, each.__code__.co_consts) for each in functions]
    translated.__cute_hash__ = hashlib.sha256(repr((translated.__name__, code)).encode()).hexdigest()
    return translated


def cute_arguments(mask_mod: Any, score_mod: Any) -> dict[str, Any]:
    """The keywords of `flash_attn_func` that stand for the two functions, either of which may be None."""
    from cutlass import Boolean, Float32

    aux: list[Tensor] = []
    mask_with = mask_mod and _on_aux_tensors(mask_mod, aux)
    score_with = score_mod and _on_aux_tensors(score_mod, aux)

    def keeps(b: Any, h: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any) -> Any:
        return _each_lane(mask_with(aux_tensors), Boolean, b, h, q_idx, kv_idx)

    def forward(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any) -> Any:
        def value(score: Any, *indices: Any) -> Any:
            return score_with(aux_tensors)(ScoreAndSlope(score, 1.0), *indices).value

        return _each_lane(value, Float32, score, b, h, q_idx, kv_idx)

    def backward(
        grad: Any, score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any
    ) -> Any:
        def gradient(grad: Any, score: Any, *indices: Any) -> Any:
            return grad * score_with(aux_tensors)(ScoreAndSlope(score, 1.0), *indices).slope

        return _each_lane(gradient, Float32, grad, score, b, h, q_idx, kv_idx)

    arguments = {"aux_tensors": aux or None}
    if mask_mod:
        arguments["mask_mod"] = _known_as(keeps, mask_mod, score_mod)
    if score_mod:
        arguments["score_mod"] = _known_as(forward, mask_mod, score_mod)
        arguments["score_mod_bwd"] = _known_as(backward, mask_mod, score_mod)
    return arguments
