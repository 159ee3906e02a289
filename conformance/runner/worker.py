"""The worker process: the only place where a kernel, or a user's file, is run. One with no source only judges."""

import contextlib
import faulthandler
import fcntl
import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import sys
from collections.abc import Hashable
from dataclasses import replace
from functools import singledispatchmethod
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from attn_conformance import repro
from attn_conformance.backends import cuda_pages, discovery, extending
from attn_conformance.backends.base import Backend
from attn_conformance.backends.call import Call, device_of
from attn_conformance.backends.caller import Caller
from attn_conformance.backends.guard_pages import Guards, HostMemory
from attn_conformance.backends.limits import why_not
from attn_conformance.backends.memory import finish_on_device, held_bytes
from attn_conformance.cases import Case
from attn_conformance.cases.user_input import InputError
from attn_conformance.cases.variant_axes import triton_variant
from attn_conformance.clauses import RULES, STEPS, steps_for
from attn_conformance.clauses.bounds import Trials
from attn_conformance.clauses.completes import FORWARD_STEP
from attn_conformance.judge import judge_all
from attn_conformance.measure.answer import Answer, Stop, to_bytes
from attn_conformance.measure.findings import Findings, Lead
from attn_conformance.measure.sightings import Overrun
from attn_conformance.reports.records import Compiled, Outcome, Picture, Reason
from attn_conformance.repro.running import run_as_main
from attn_conformance.repro.tolerances import widest
from attn_conformance.runner import messages, stated_domain
from attn_conformance.runner.compiling import CompileCounter
from attn_conformance.runner.describe import Description, claims_of, describe
from attn_conformance.runner.exceptions import classify, summary
from attn_conformance.runner.fitting import declarations, fit_backend
from attn_conformance.runner.problems import clauses_of, problem_for, variant_of
from attn_conformance.runner.references import References
from attn_conformance.runner.resources import is_large, why_too_large


class Role(NamedTuple):
    guards: bool = False  # its GPU tensors get guard pages
    under: tuple[str, ...] = ()  # the command of a sanitizer
    keeps_bytes: int = 0  # of the references that it computes


def serve(connection: Connection, source: str, log: str, surroundings: messages.Surroundings, role: Role) -> None:
    _move_in(surroundings)
    _detach(log)
    discovery.distrust_bytecode()
    if role.under:
        _start_again_under(role.under, connection, source)
    _answer_requests(Server(connection, source, role.guards, role.keeps_bytes))


def _move_in(surroundings: messages.Surroundings) -> None:
    os.chdir(surroundings.folder)
    sys.path[:] = surroundings.path
    importlib.invalidate_caches()
    os.environ.clear()
    os.environ.update(surroundings.environment)


def _start_again_under(command: tuple[str, ...], connection: Connection, source: str) -> None:
    """The connection goes as standard input, which any program passes on. Each tensor gets its own allocation."""
    os.dup2(connection.fileno(), 0)
    parent = multiprocessing.parent_process()
    assert parent is not None
    os.set_inheritable(parent.sentinel, True)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    os.execve(command[0], [*command, sys.executable, "-m", __name__, source], environment)


def _answer_requests(server: "Server") -> None:
    connection = server.connection
    while True:
        request = pickle.loads(connection.recv_bytes())
        try:
            server.send(messages.Done(server.answer(request)))
        except BaseException as error:
            server.send(messages.Failed(str(error) if isinstance(error, InputError) else summary(error)))


def _detach(log: str) -> None:
    os.setsid()
    # A run in a script's background ignores SIGINT, and so would the compilers that it has to interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The system kills this group, compilers included, when the parent's pipe closes, even if a kernel is hung.
    parent = multiprocessing.parent_process()
    assert parent is not None
    fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
    if not parent.is_alive():
        os._exit(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    faulthandler.enable()
    gc.freeze()  # or each full collection would walk, and so copy, all that the fork server imported
    if "OMP_NUM_THREADS" not in os.environ:  # most cases are tiny, and several workers run at once
        torch.set_num_threads(1)


class Server:
    def __init__(self, connection: Connection, source: str, guards: bool = False, keeps_bytes: int = 0) -> None:
        self.connection = connection
        self.source = source
        self.backends: dict[str, Backend] = {}
        self.compiled: set[tuple[str, Hashable]] = set()
        self._held: list[messages.Note] = []  # those that can wait for the next to be sent
        self._counter = CompileCounter()
        self._references = References(keeps_bytes)
        self._host_guards = Guards(HostMemory())
        self._gpu_guards: Guards | Exception = RuntimeError("this worker has torch's own allocator")
        if guards and torch.version.cuda:  # before the source is loaded, which may use the GPU
            try:
                self._gpu_guards = cuda_pages.install()
            except (OSError, AttributeError, RuntimeError) as error:
                self._gpu_guards = error

    def send(self, note: messages.Note) -> None:
        notes = [*self._held, note]
        self._held = []
        self.connection.send_bytes(pickle.dumps(notes, protocol=5))

    @singledispatchmethod
    def answer(self, request: object) -> Any:
        raise TypeError(request)

    @answer.register
    def _load(self, request: messages.Load) -> list[str]:
        backends = discovery.load(self.source) if self.source else []
        self.backends = {backend.name: backend for backend in backends}
        # Describing imports the library, in the environment that its adapter asks for.
        descriptions = [self._described(name) for name in request.prepare]
        if any(each.info.arch.startswith(("sm", "gfx")) for each in descriptions):
            with contextlib.suppress(RuntimeError):  # the first call meets it again, and is the one to report it
                finish_on_device()
        return list(self.backends)

    @answer.register
    def _get_ready(self, request: messages.GetReady) -> None:
        if request.on_gpu:
            finish_on_device()

    @answer.register
    def _adopt(self, request: messages.Adopt) -> list[str]:
        _move_in(request.surroundings)
        self.source = request.source
        return self._load(messages.Load(request.prepare))

    @answer.register
    def _describe(self, request: messages.Describe) -> Description:
        backend = self.backends[request.name]
        described = self._described(request.name)
        return replace(described, info=replace(described.info, declares=declarations(backend, backend.capabilities)))

    def _described(self, name: str) -> Description:
        described = describe(self.backends[name], self.source)
        gc.freeze()  # a full collection takes half a second over what a serving engine imports
        return described

    @answer.register
    def _fit_to(self, request: messages.FitTo) -> None:
        for name in request.names:
            self._fit(self.backends[name], request)

    def _fit(self, backend: Backend, request: messages.FitTo) -> None:
        def announce(probe: Case | None) -> None:
            if probe is None:
                self.send(messages.Began(messages.FITTING, slow=True))
            else:
                self.send(messages.Began(probe.id, slow=backend.compiles))

        fit = fit_backend(
            backend,
            request.tiers,
            may_call=backend.name not in request.not_called,
            fatal=request.fatal.get(backend.name, ()),
            announce=announce,
            few_variants=request.few_variants,
        )
        self.send(messages.FitFound(backend.name, fit))

    @answer.register
    def _variants(self, request: messages.Variants) -> dict[Hashable, list[Case]]:
        backend = self.backends[request.name]
        groups = dict[Hashable, list[Case]]()
        for case in sorted(request.cases, key=lambda case: case.size):
            if why_not(backend, case):
                continue
            variant = _variant(backend, case)
            if variant is not None:
                groups.setdefault(variant, []).append(case)
        return groups

    @answer.register
    def _free_gpu_memory(self, request: messages.FreeGpuMemory) -> int | None:
        return torch.cuda.mem_get_info()[0] if torch.cuda.is_initialized() else None

    @answer.register
    def _judge(self, request: messages.Judge) -> list[Findings]:
        return self._references.judge(request.case, request.answers, request.clauses)

    @answer.register
    def _illustrate(self, request: messages.Illustrate) -> Picture:
        backend = self.backends[request.name]
        case = request.case
        draw = RULES[request.clause].picture
        assert draw is not None
        self.send(messages.Began("recovery", self._may_compile(backend, case)))
        return draw(Caller(backend, case, problem_for(backend, case)), request.lead)

    @answer.register
    def _script(self, request: messages.Script) -> str:
        backend = self._overridden(request)
        case = request.case
        if reason := why_not(backend, case) or stated_domain.own_objection(backend, case):
            raise InputError(f"{request.name} cannot run {case}: {reason}")
        if request.lead:
            return repro.script(
                backend,
                self.source,
                case,
                request.lead,
                request.title,
                saved=request.saved,
                standalone=request.standalone,
                hang_seconds=request.hang_seconds,
                earlier=request.earlier,
            )
        problem = problem_for(backend, case)
        rule = RULES[request.clause or STEPS[FORWARD_STEP]]
        tolerances = widest(problem, backend.precision, "dq_lse" in rule.needs)
        lead = Lead(rule.scripted or FORWARD_STEP.name, sample=problem.sample)
        return repro.script(backend, self.source, case, lead, tolerances=tolerances)

    @answer.register
    def _run_script(self, request: messages.RunScript) -> str:
        return run_as_main(request.script, request.source)

    def _overridden(self, request: messages.Attempt | messages.Script) -> Backend:
        backend = self.backends[request.name]
        if not request.overrides:
            return backend
        return stated_domain.lifted(backend).with_options(**request.overrides)

    @answer.register
    def _attempt(self, request: messages.Attempt) -> int:
        if request.compilers:
            os.environ.setdefault("MAX_JOBS", str(request.compilers))  # which FlashInfer and torch give to ninja
        backend = self._overridden(request)
        if stop := _declined(backend, request.case):
            self._held.append(messages.Stopped(FORWARD_STEP.name, stop))
        else:
            self._call(backend, request)
        return held_bytes()

    @answer.register
    def _plain_call(self, request: messages.PlainCall) -> None:
        call = self._begin(request.name, request.case)
        dout = call.dout() if request.backward and call.backward else None
        call.attend()
        if dout is not None:
            call.differentiate(call.out, dout)
        if call.out.is_cuda:
            finish_on_device()

    @answer.register
    def _bounds(self, request: messages.Bounds) -> messages.Guarded:
        call = self._begin(request.name, request.case)
        on_gpu = call.tensors[0].is_cuda
        guards = self._gpu_guards if on_gpu else self._host_guards
        if isinstance(guards, Exception):
            raise InputError(f"guard pages cannot be set up here: {guards}")
        guards.tight = request.tight
        guards.whole_words = request.whole_words

        def announce(overrun: Overrun | None) -> None:
            self.send(messages.GuardsSet(overrun))

        trials = Trials(guards, call, backward=request.backward and call.backward, announce=announce)
        try:
            with self._counter.counting(self._note_compiled, may_compile=False):
                seen = trials.run(
                    spared=request.spared, locate=request.locate, only=request.only, controls=request.controls
                )
        except Exception:
            if on_gpu:
                finish_on_device()  # a fault on the device says more than what a library made of it
            raise
        return messages.Guarded(seen, guards.mapped_bytes)

    def _begin(self, name: str, case: Case) -> Call:
        backend = self.backends[name]
        self.send(messages.Began(FORWARD_STEP.name, self._may_compile(backend, case)))
        return Call(backend, case, problem_for(backend, case))

    def _call(self, backend: Backend, request: messages.Attempt) -> None:
        case = request.case
        device = device_of(backend)
        # The results of a large case would take too long to send, and only this process knows an extension's meaning.
        judged_here = not request.problem and (is_large(case, device.type == "cuda") or bool(case.extension))
        slow = self._may_compile(backend, case)
        caller = Caller(backend, case, request.problem or problem_for(backend, case))
        clauses = clauses_of(caller.problem, case, request.clauses)
        caller.announce_wait = lambda why: self.send(messages.MayWait(why))
        caller.announce_delay = lambda: self.send(messages.StillDelayed())
        stops = dict[str, Stop]()
        for step in steps_for(caller, clauses):
            if step.name in request.fatal:
                stops[step.name] = request.fatal[step.name]
                break
            if step.name in request.declined:
                stops[step.name] = request.declined[step.name]
                self._held.append(messages.Stopped(step.name, stops[step.name]))
                continue
            self.send(messages.Began(step.name, slow))
            try:
                with self._counter.counting(self._note_compiled, may_compile=slow and step.main):
                    results = step.run(caller)
                if step is FORWARD_STEP:
                    stated_domain.require_lse(backend, results)
            except BaseException as error:
                stop = _stop_for(error, backend, case)
                stops[step.name] = stop
                self._held.append(messages.Stopped(step.name, stop))
                if step is FORWARD_STEP or stop.outcome == Outcome.CRASH:
                    return
            else:
                caller.note(step.name, results, step.main)
                if not judged_here:
                    self._held.append(messages.Gave(step.name, step.main, to_bytes(results)))
        if judged_here and clauses:
            self.send(messages.Began(messages.JUDGING, slow=True))
            problem = caller.problem
            answer = Answer(caller.main, caller.further, stops)
            answer.precision = backend.precision
            answer.lse_base = backend.lse_base
            answer.claims = claims_of(backend)
            del caller  # and with it the kernel's own copy of the inputs
            with extending.blaming_extension(case):
                (findings,) = judge_all(problem, [answer], clauses)
            self._held.append(messages.Judged(findings))

    def _note_compiled(self, compiled: Compiled) -> None:
        self._held.append(messages.HasCompiled(compiled))

    def _may_compile(self, backend: Backend, case: Case) -> bool:
        """Whether this is the process's first call of the case's variant."""
        variant = variant_of(backend, case)
        if variant is None or (backend.name, variant) in self.compiled:
            return False
        self.compiled.add((backend.name, variant))
        return True


def _variant(backend: Backend, case: Case) -> Hashable | None:
    """Only a kernel that compiles is asked. If it states no `variant`, it was seen to launch Triton kernels."""
    return variant_of(backend, case) if backend.compiles else triton_variant(case)


def _stop_for(error: BaseException, backend: Backend, case: Case) -> Stop:
    stop = stated_domain.of_exception(backend, case, error) or classify(error, backend, case)
    return stop if stop.reason else messages.stop_of(stop.outcome, stop.message)


def _declined(backend: Backend, case: Case) -> Stop | None:
    if why := why_not(backend, case):
        return Stop(Outcome.UNSUPPORTED, why)
    if stop := stated_domain.of_declaration(backend, case):
        return stop
    if why := why_too_large(backend, case):
        return Stop(Outcome.UNSUPPORTED, why, Reason.TOO_LARGE)
    return None


if __name__ == "__main__":  # under a sanitizer
    inherited = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _answer_requests(Server(inherited, sys.argv[1]))
