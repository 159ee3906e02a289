"""Whether a user's tensors are plain noise, so that rounding errors are independent and sigma describes them.

Each test looks for one way in which errors can line up. Failing one wrongly only costs the sharper rules.
"""

import math

import torch
from torch import Tensor

from attn_conformance.cases.problem import Data, Problem
from attn_conformance.measure.sections import Section
from attn_conformance.rounding import UNIT_ROUNDOFF, g

_DEVIATIONS = 6.5  # that noise does not reach, in any statistic
_COLUMNS = 32  # of each head, that the costlier tests look at
_ELEMENTS = 2**24  # that are tested at once
_BATCHES = 8  # and sequences of each, on which a score_mod is tried
_LARGE = 64.0  # for a logit or its bias


def data_of(problem: Problem) -> Data:
    of_keys = _sizes_of_noise(problem.k, problem.v, heads_may_repeat=True)
    if not of_keys:
        return Data.UNKNOWN
    of_queries = _sizes_of_noise(problem.q)
    if not of_queries or not _logits_are_spread(problem, of_queries[0] * of_keys[0]):
        return Data.UNKNOWN
    if problem.dout is None or (problem.dlse is None and _sizes_of_noise(problem.dout)):
        return Data.INDEPENDENT
    return Data.INDEPENDENT_QKV


def _logits_are_spread(problem: Problem, product: float) -> bool:
    """Logits that lie close together give equal probabilities, which round alike. Huge ones all lose the same bits.

    `product` is the RMS of Q times that of K.
    """
    deviation = product * math.sqrt(problem.q.shape[2])
    for name in ("scale", "q_scale", "k_scale"):
        if (scale := problem.options.get(name)) is not None:
            deviation *= float(torch.as_tensor(scale).abs().max())
    capped = min(deviation, problem.options.get("softcap") or math.inf)
    if not (capped > 16 * UNIT_ROUNDOFF[problem.q.dtype] and deviation < _LARGE):
        return False
    if not score_mod_keeps_spread(problem, capped):
        return False
    bias = problem.options.get("bias")
    if bias is None or not bias.numel():
        return True
    return all(rows.nan_to_num(0, 0, 0).abs_().max() < _LARGE for rows in bias.split(1024, 2))


def score_mod_keeps_spread(problem: Problem, deviation: float = 1.0) -> bool:
    """Of scores with this deviation, in the first and the last row of each length."""
    if problem.options.get("score_mod") is None:
        return True
    u = UNIT_ROUNDOFF[problem.q.dtype]
    huge = max(_LARGE, u / g(0))  # from here on, what float32 loses of a logit counts beside P's own rounding
    section = Section.whole(problem)
    for batch in section.batches[:_BATCHES]:
        if not batch.queries or not batch.keys:
            continue
        rows = sorted({0, batch.queries - 1})
        visibility = section.visibility(batch._replace(rows=rows, sequences=batch.sequences[:_BATCHES]))
        block = visibility.block(slice(0, len(rows)), slice(0, batch.keys))
        shape = (len(batch.sequences[:_BATCHES]), problem.heads, len(rows), batch.keys)
        scores = torch.full(shape, deviation, dtype=torch.float64, device=problem.q.device)
        score_mod = visibility.meanings[-1]
        high = score_mod.logits(block, scores.clone())
        low = score_mod.logits(block, -scores)
        moves = (high - low).abs().nan_to_num_(nan=1.0, posinf=1.0)
        if block.visible is not None:
            high = high.masked_fill(~block.visible, -math.inf)
        largest = high.amax(3, keepdim=True).nan_to_num_(0, 0, 0)
        moves.masked_fill_(high < largest - _LARGE, 1.0)  # those keys have no weight
        if moves.min() <= 32 * u or largest.abs().max() >= huge:
            return False
    return True


def _sizes_of_noise(*tensors: Tensor, heads_may_repeat: bool = False) -> list[float]:
    """The RMS of each [T, H, D] tensor if they are independent noise, and else nothing."""
    if min(x.numel() for x in tensors) < 32:
        return []
    tokens, heads = tensors[0].shape[:2]
    step = max(1, _ELEMENTS // (tokens * sum(x.shape[2] for x in tensors)))  # heads at a time
    failures = []
    sizes = []
    hashes = []
    for pieces in zip(*(x.split(step, 1) for x in tensors), strict=True):
        wide = [x.transpose(0, 1).float() for x in pieces]
        rms = [torch.linalg.vector_norm(x) / math.sqrt(x.numel()) for x in wide]
        unit = [x / size for x, size in zip(wide, rms, strict=True)]
        few_columns = [x[..., :: math.ceil(x.shape[2] / _COLUMNS)] for x in unit]
        failures.append(_has_structure(torch.cat(unit, 2)))
        failures.append(_is_correlated(torch.cat(few_columns, 2)))
        sizes.append(torch.stack(rms))
        hashes.append(torch.stack([_hashes(x) for x in few_columns]))
    # Equal hashes lie side by side once they are sorted.
    ordered = torch.cat(hashes, 1).view(len(tensors), heads if heads_may_repeat else 1, -1).sort().values
    failures.append((ordered[..., 1:] == ordered[..., :-1]).any())
    # The verdict and the sizes go in one tensor, so that a GPU is waited for once.
    any_failure = torch.stack(failures).any().float()
    failed, *found = torch.cat([any_failure[None], torch.stack(sizes).amin(0)]).tolist()
    return found if not failed and min(found) > 2**-10 else []


def _has_structure(unit: Tensor) -> Tensor:
    """An outlier, a column with a mean, or neighbouring columns that go together. `unit` is [H, T, D], of RMS 1."""
    neighbours = (unit[..., 1:] * unit[..., :-1]).sum().abs() / math.sqrt(unit.numel())
    means = unit.sum(1).square_() / unit.shape[1]
    worst = torch.stack([unit.abs().max(), means.max().sqrt_(), 1.5 * neighbours]).max()
    return ~(worst < _DEVIATIONS) | _exceeds_chance(means)


def _is_correlated(unit: Tensor) -> Tensor:
    """Whether any two columns go together, as they do where V follows from K or tokens lie in few directions."""
    products = (unit.mT @ unit).square_().triu_(1) * (2 / unit.shape[1])
    return _exceeds_chance(products)


def _exceeds_chance(squares: Tensor) -> Tensor:
    """For noise, each of `squares` has a mean of 1."""
    return squares.mean() > 1.5 + _DEVIATIONS * math.sqrt(2 / squares.numel())


def _hashes(unit: Tensor) -> Tensor:
    """Equal for tokens that are equal or nearly so. Cells are as coarse as leaves noise no chance to collide."""
    columns = unit.shape[2]
    weights = (torch.arange(3, 3 + columns, device=unit.device) ** 11 % 1_000_000_007) ** 2 % 2**44
    cells_per_unit = max(1.0, 2 ** (56 / columns - 2))
    cells = (unit * cells_per_unit).floor_().long()
    return (cells * weights).sum(2)
