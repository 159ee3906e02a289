"""Which cases a backend is not to be given."""

from attn_conformance.backends import extending, formats, needs
from attn_conformance.backends.base import Backend
from attn_conformance.backends.call import device_of, differentiates, gpu_of, layout_of
from attn_conformance.cases import Case


def why_not(backend: Backend, case: Case) -> str | None:
    return _why_not_called(backend, case) or extending.why_not(backend, case)


def _why_not_called(backend: Backend, case: Case) -> str | None:
    if layout_of(backend).merges and case.parts is None:
        return "only merges the parts of a split KV"
    if "far" in case.views and device_of(backend).type != "cuda":
        return "offsets past 2^31 are tried on GPUs only"
    overflows = case.dtype == "fp16" and abs(case.logits or 0) > 6e4 * abs(case.softmax_scale)
    if overflows and backend.precision == "scores16":
        return "its 16-bit scores cannot hold these logits"
    if reason := backend.capabilities.why_not(case) or needs.why_not(backend, gpu_of(backend), case):
        return reason
    if reason := backend.declines(case):
        return reason
    if case.kv_format and (reason := formats.why_not(backend.kv_format, case, device_of(backend))):
        return reason
    if case.learned and not differentiates(backend, case):
        return "has no backward pass on this case"
    return None
