"""Runs a backend on a user's inputs, in a worker, and leaves a small file and a script for a failure."""

import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_conformance.backends.layouts.packed import offsets, to_lse
from attn_conformance.cases import Case, features, tensors
from attn_conformance.cases.encodings import ENCODINGS
from attn_conformance.cases.fields import dtype_name
from attn_conformance.cases.kv_formats import CUSTOM, FORMATS
from attn_conformance.cases.problem import Problem
from attn_conformance.cases.user_input import InputError
from attn_conformance.clauses.dropout import with_kept_set
from attn_conformance.direct import dumps
from attn_conformance.direct.judging import is_default_scale, result_of, undisturbed
from attn_conformance.direct.result import Result, Status
from attn_conformance.direct.shrinking import shrunk
from attn_conformance.measure.answer import Answer
from attn_conformance.measure.expected import Expected
from attn_conformance.measure.sections import sections
from attn_conformance.reports.records import BROKEN, Verdict
from attn_conformance.runner import messages
from attn_conformance.runner.describe import Description
from attn_conformance.runner.pool import Pool
from attn_conformance.runner.supervisor import WorkerFailed
from attn_conformance.runner.trials import try_file

# A case names a pattern for each of these. The problem's own tensor takes its place.
_STAND_INS = {"mask": "heads", "bias": "dense", "alibi": True, "sinks": True}
_OF_THE_INPUTS = (*features.BY_KEYWORD["k_scale"].keywords, *features.BY_KEYWORD["rotary_cos"].keywords)


class Rerun(NamedTuple):
    """One call of a backend on a user's inputs, or on a part of them."""

    case: Case
    problem: Problem
    answer: Answer
    result: Result

    @property
    def failure(self) -> Verdict:
        return min(self.result.failures, key=lambda verdict: verdict.follows is not None)


class Replayer:
    def __init__(self, backend: Description, pool: Pool) -> None:
        self.backend = backend
        self.pool = pool
        self.worker = pool.workers[backend.source]
        self.name = backend.info.name

    def first_run(self, problem: Problem) -> Rerun:
        """On the whole of the user's problem. Its result says what of that the backend was not asked for."""
        rerun = self._run(self._adapted(problem))
        result = rerun.result
        if problem.dlse is not None:
            result = result.leaving_unjudged("the loss on the LSE, which is not replayed; leave it out of the file")
        elif problem.dout is not None and "dq" not in rerun.answer.main and not rerun.answer.stops:
            advice = "declare it with backward=True, or leave out dout and the gradients with --ignore"
            result = result.leaving_unjudged(f"the backward pass, which the kernel did not make; {advice}")
        elif problem.learned:
            name = f"d{problem.learned}"
            result = result.leaving_unjudged(f"{name}, which is not replayed; leave it out with --name {name}=")
        return rerun._replace(result=result)

    def _adapted(self, problem: Problem) -> Problem:
        """As the suite gives a problem to this backend: in its dtypes, and with no loss on the LSE."""
        problem = _in_a_format_of(self.backend, _as_attended(problem))
        options = dict(problem.options)
        takes = self.backend.capabilities.features
        del options["dropout_mask"]  # the backend draws its own
        for name, value in options.items():
            if torch.is_tensor(value):
                options[name] = _as_kernels_take_it(name, value, problem)
        # With as many queries as keys the alignments agree, and only the backend's own lets them be cut apart.
        if problem.q_lens == problem.kv_lens and options["align"] not in takes:
            options["align"] = "br" if "br" in takes else "tl"
        dout = problem.dout if problem.dlse is None else None
        return replace(problem, dout=dout, dlse=None, options=options)

    def _run(self, problem: Problem) -> Rerun:
        """Raises an InputError, with the reason, if the backend cannot be given this problem."""
        case = self._case(problem)
        given = {name: x for name, x in problem.options.items() if torch.is_tensor(x)}
        problem = replace(problem, options=tensors.arguments(case) | given)
        request = messages.Attempt(self.name, case, (), _overrides(problem), problem=problem)
        answer = self.worker.attempt(request).answer
        answer.precision = self.backend.info.precision
        answer.lse_base = self.backend.lse_base
        for step, stop in [*answer.stops.items()]:
            if stop.outcome in BROKEN:
                continue
            if not answer.main:
                raise InputError(f"{stop.outcome}: {stop.message}")
            del answer.stops[step]  # `first_run` says what is missing
        if problem.dout is None:
            answer.main = {name: x for name, x in answer.main.items() if name in ("out", "lse")}
        with undisturbed(problem.q.device):
            return Rerun(case, problem, answer, result_of(problem, answer))

    def _case(self, problem: Problem) -> Case:
        """Tells the backend's limits and layout the shape of the problem."""
        can = self.backend.capabilities
        d = problem.q.shape[2]
        dv = problem.v.shape[2]
        fields = dict[str, Any]()
        for keyword, value in problem.options.items():
            if value is not None:
                key = features.BY_KEYWORD[keyword].key
                fields[key] = value.shape[2] if key == "topk" else _STAND_INS.get(key, value)
        if is_default_scale(fields["scale"], d):
            del fields["scale"]
        if "window" in fields:
            fields["window"] = tuple(None if side is None or side > 2**30 else side for side in fields["window"])
        if "page" in can.features and problem.page in (can.page_sizes or (problem.page,)):
            fields["page"] = problem.page
        fields["latent"] = can.latent and torch.equal(problem.k[..., :dv], problem.v)
        return Case(
            q=problem.q_lens,
            kv=problem.kv_lens,
            heads=problem.heads,
            kv_heads=problem.kv_heads,
            d=d,
            dv=dv,
            dtype=dtype_name(problem.q.dtype),
            **fields,
        )

    def shrink(self, run: Rerun, stem: Path) -> list[str]:
        """Writes the smallest problem that fails as `run` does, and a script for it. Gives the lines that say so."""
        smallest = run
        first = run.failure

        def fails(problem: Problem) -> bool:
            nonlocal smallest
            try:
                again = self._run(problem)
            except InputError:
                return False
            if again.result.status != Status.WRONG or not _alike(first, again.failure):
                return False
            smallest = again
            return True

        _, finished = shrunk(run.problem, fails)
        name = re.sub(r"[^\w.-]+", "_", f"{stem.name}-{self.name}", flags=re.ASCII)
        file = stem.with_name(f"{name:.200}.safetensors")
        dumps.save(file, _as_given(smallest))
        how = "shrunk" if finished else "shrunk, until time was up,"
        return [
            f"{how} to {smallest.result.call}",
            f"there, {smallest.failure.message}",
            f"its tensors: {shlex.join(['attn-conformance', 'check', str(file)])}",
            self._script(smallest, file),
        ]

    def _script(self, run: Rerun, file: Path) -> str:
        failure = run.failure
        title = f"`{failure.clause}`: {failure.explanation or failure.outcome}"
        lead = run.result.findings[failure.clause].lead
        request = messages.Script(self.name, run.case, lead, failure.clause, title, file.name, _overrides(run.problem))
        script = file.with_suffix(".py")
        try:
            script.write_text(self.worker.ask(request), encoding="utf-8")
        except WorkerFailed as error:
            return f"no script: {error}"
        trial = try_file(self.pool.blank(self.backend), script.resolve(), failure, self.backend.source)
        if not trial.shows_the_fault:
            script.unlink()
            return trial.words
        return f"its script: {shlex.join(['python', str(script)])}"


def _as_kernels_take_it(name: str, option: Tensor, problem: Problem) -> Tensor:
    if option.ndim == 4:  # a mask or bias may not broadcast over the keys
        option = option.expand(-1, -1, -1, max(problem.kv_lens, default=0))
    if name == "indices":
        return option.int()
    if option.is_floating_point():
        return option.to(problem.q.dtype if name == "bias" else torch.float32)
    return option


def _in_a_format_of(backend: Description, problem: Problem) -> Problem:
    """K and V stay in the file's stored format if the backend takes that, and otherwise go into its first."""
    takes = backend.capabilities.kv_formats
    name = problem.options["kv_format"] if problem.options["kv_format"] in takes else takes[0]
    if name == CUSTOM:
        raise InputError("a kernel with a KVFormat of its own is not replayed; judge its rows with assert_attention")
    dtype = torch.float32 if name else problem.q.dtype  # which encodes to the same rows again
    options = {**problem.options, "kv_format": name}
    latent = bool(name) and backend.capabilities.latent
    return replace(problem, k=problem.k.to(dtype), v=problem.v.to(dtype), options=options, decoded=False, latent=latent)


def _as_attended(problem: Problem) -> Problem:
    """Plain attention on the tensors once they are dequantised and rotated. A case cannot hold a user's scales."""
    options = {**problem.options, "out_scale": None}
    problem = replace(problem, options=options, fp8={}, appends=False, learned=None)
    if all(options[keyword] is None for keyword in _OF_THE_INPUTS):
        return problem
    made: dict[str, Any] = {name: getattr(problem, name).clone() for name in "qkv"}
    for section in sections(problem):
        attentions = Expected(section).attentions
        for name, x in made.items():
            own = section.pack(f"d{name}", (getattr(each, name) for each in attentions))
            x[section.tokens(f"d{name}"), section.heads(f"d{name}")] = own.to(x.dtype)
    return replace(problem, **made, options=options | dict.fromkeys(_OF_THE_INPUTS))


def _overrides(problem: Problem) -> dict[str, Any]:
    return {"backward": False, "backward_on": None} if problem.dout is None else {}


def _alike(first: Verdict, again: Verdict) -> bool:
    same_cause = first.diagnosis in ("unexplained", again.diagnosis)
    return (first.clause, first.outcome) == (again.clause, again.outcome) and same_cause


def _as_given(run: Rerun) -> dict[str, Any]:
    """The problem and the kernel's results, as a file holds them: in `bshd` unless the batch is ragged."""
    problem = with_kept_set(run.problem, run.answer) or run.problem
    answer = run.answer
    given = dict(problem.options) | {"precision": answer.precision, "lse_base": answer.lse_base}
    if run.case.ragged:
        given["layout"] = "varlen"
        given["cu_seqlens_q"] = offsets(problem.q_lens, "cpu")
        given["cu_seqlens_k"] = offsets(problem.kv_lens, "cpu")
    else:
        given["layout"] = "bshd"
    batch = run.case.batch
    packed = {"q": problem.q, "k": problem.k, "v": problem.v, "dout": problem.dout, **answer.main}
    if stored := run.case.kv_format:
        packed |= {name: ENCODINGS[stored].encode(getattr(problem, name)) for name in "kv"}
        if run.case.latent and FORMATS[stored].is_scaled:
            packed["v"] = packed["k"]
            given["latent"] = True
    for name, tensor in packed.items():
        if tensor is None:
            continue
        if name == "lse":
            given[name] = to_lse(tensor, "cpu", batch=() if run.case.ragged else (batch,))
        else:
            given[name] = tensor if run.case.ragged else tensor.unflatten(0, (batch, len(tensor) // batch))
    return given
