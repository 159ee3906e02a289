"""From a case to its problem."""

from collections.abc import Iterator
from dataclasses import replace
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
    for feature in filter(lambda feature: feature.keywords, features.ALL):
        plain = (getattr(case, feature.key) if feature.is_on(case) else None,)
        values.update(zip(feature.keywords, feature.arguments(case) if feature.arguments else plain, strict=True))
    return values


def _follow(case: Case, lines: Recipe, device: torch.device | str) -> dict[str, Any]:
    dtypes = {"dtype": TORCH_DTYPES[case.dtype], "float32": torch.float32}
    return follow(lines, {"device": device, "q_lens": case.q, "kv_lens": case.kv, **dtypes})


def _problem(case: Case, made: dict[str, Any]) -> Problem:
    plain = case.values == "normal" and case.logits is None and case.bias != "low" and "broadcast" not in case.views
    data = Data.INDEPENDENT if plain else Data.OFFSET if case.values == "offset" else Data.SHAPED
    options = {name: made.get(name, value) for name, value in arguments(case).items()}
    q, k, v, dout, dlse = (made[name] for name in _shapes(case))
    narrow = dict.fromkeys(fp8.stored(case), torch.float8_e5m2 if case.e5m2 else torch.float8_e4m3fn)
    problem = Problem(q, k, v, case.q, case.kv, options, dout, dlse, data, case.parts, case.latent, case.page)
    return replace(problem, fp8=narrow, appends=case.append, learned=case.learned)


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
        huge = [feature for feature in case.in_use if feature.elements(case)]
        made |= {line.targets[0]: (blank == 0).view(1, 1, 1, 1) for feature in huge for line in feature.tensors(case)}
        made |= {"indices": topk.key_lists("cpu", case.q, (1,) * case.batch, length=1, stream=0)} if case.topk else {}
    return _problem(case, made | _follow(case, (line for line in lines if line.targets[0] not in made), "cpu"))
