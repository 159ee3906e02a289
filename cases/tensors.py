"""From a case to its problem."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from attn_conformance.cases import features
from attn_conformance.cases.case import Case
from attn_conformance.cases.features import fp8, topk
from attn_conformance.cases.noise import noise
from attn_conformance.cases.problem import Data, Problem
from attn_conformance.cases.recipes import Assignment, Recipe, follow

TORCH_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


def _shapes(case: Case) -> dict[str, tuple[int, int, int]]:
    """In the order of their streams of noise."""
    rows = (sum(case.q), case.heads)
    keys = (sum(case.kv), case.kv_heads)
    return {
        "q": (*rows, case.d),
        "k": (*keys, case.d),
        "v": (*keys, case.dv),
        "dout": (*rows, case.dv),
        "dlse": (*rows, 1),
    }


def _feature_lines(case: Case) -> list[Assignment]:
    return [line for feature in case.in_use for line in feature.tensors(case)]


def recipe(case: Case) -> Iterator[Assignment]:
    """Noise, then what each feature does to it. A tensor that a feature reshapes stays in float32 until then."""
    shapes = _shapes(case)
    lines = _feature_lines(case)
    reshaped = [name for name in shapes if any(name in line.targets for line in lines)]
    for number, (name, shape) in enumerate(shapes.items()):
        dtype = "float32" if name in reshaped else "dtype"
        yield Assignment(name, noise, "device", dtype, stream=case.stream(number), shape=shape)
    yield from lines
    yield from (Assignment(name, rounded, name, "dtype") for name in reshaped)


def arguments(case: Case) -> dict[str, Any]:
    """The value of each of a kernel's keywords, but for the tensors that the recipe makes."""
    values: dict[str, Any] = {}
    for feature in features.ALL:
        if feature.arguments:
            values.update(zip(feature.keywords, feature.arguments(case), strict=True))
        elif feature.keywords:
            (keyword,) = feature.keywords
            values[keyword] = getattr(case, feature.key) if feature.is_on(case) else None
    return values


def _follow(case: Case, lines: Recipe, device: torch.device | str) -> dict[str, Any]:
    dtypes = {"dtype": TORCH_DTYPES[case.dtype], "float32": torch.float32}
    return follow(lines, {"device": device, "q_lens": case.q, "kv_lens": case.kv, **dtypes})


def _data(case: Case) -> Data:
    if case.values == "offset":
        return Data.OFFSET
    shaped = case.values != "normal" or case.logits is not None or case.bias == "low" or "broadcast" in case.views
    return Data.SHAPED if shaped else Data.INDEPENDENT


def _problem(case: Case, made: dict[str, Any]) -> Problem:
    fp8_dtype = torch.float8_e5m2 if case.e5m2 else torch.float8_e4m3fn
    return Problem(
        q=made["q"],
        k=made["k"],
        v=made["v"],
        q_lens=case.q,
        kv_lens=case.kv,
        options={name: made.get(name, value) for name, value in arguments(case).items()},
        dout=made["dout"],
        dlse=made["dlse"],
        data=_data(case),
        parts=case.parts,
        latent=case.latent,
        page=case.page,
        fp8=dict.fromkeys(fp8.stored(case), fp8_dtype),
        appends=case.append,
        learned=case.learned,
    )


def build(case: Case, device: torch.device | str = "cpu") -> Problem:
    return _problem(case, _follow(case, recipe(case), device))


def outline(case: Case) -> Problem:
    """The problem with Q, K and V left blank, which is enough to tell which queries see which keys.

    A mask too large to make twice is taken to keep every key, and lists as large to hold the first or none.
    """
    shapes = _shapes(case)
    blank = torch.zeros(())
    lines = [line for line in _feature_lines(case) if shapes.keys().isdisjoint(line.targets)]
    made = {name: blank.expand(shape) for name, shape in shapes.items()}
    if case.mask_elements > 2**26:
        keeps_all = torch.ones(1, 1, 1, 1, dtype=torch.bool)
        for feature in case.in_use:
            if feature.elements(case):
                made |= {line.targets[0]: keeps_all for line in feature.tensors(case)}
        if case.topk:
            made["indices"] = topk.key_lists("cpu", case.q, (1,) * case.batch, length=1, stream=0)
    left_to_make = [line for line in lines if line.targets[0] not in made]
    return _problem(case, made | _follow(case, left_to_make, "cpu"))
