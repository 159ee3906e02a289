"""`Workload`: the cases that stand for a model at a batch and a context."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from attn_conformance.cases import kv_formats
from attn_conformance.cases.case import Case
from attn_conformance.cases.corpus import Selection
from attn_conformance.cases.fields import DTYPES, dtype_name
from attn_conformance.cases.models.edges import EDGES, edges
from attn_conformance.cases.models.lengths import MAX_LENGTH
from attn_conformance.cases.models.model import Layer, Model
from attn_conformance.cases.models.phases import PHASES, LayerLoad
from attn_conformance.cases.syntax import bounded
from attn_conformance.cases.user_input import InputError, one_of

MAX_BATCH = 4096
# Small enough for a CPU.
DEFAULT_BATCH = 8
DEFAULT_CONTEXT = 2048
_LARGEST_IMAGE = 65536  # in patches: Qwen-VL's 16,384 tokens of four each
KV_DTYPES = ("model", "fp8", "fp8_e5m2")
_KV_SPELLINGS = {
    **dict.fromkeys(("fp8_e4m3", "e4m3", "float8_e4m3fn"), "fp8"),
    **dict.fromkeys(("e5m2", "float8_e5m2"), "fp8_e5m2"),
}
_SOURCES = {**PHASES, EDGES: edges}


@dataclass(frozen=True)
class Workload:
    """Each case's family is its kind of layer and its phase, as in `sliding/decode`."""

    model: Model
    batch: int
    context: int
    dtypes: tuple[str, ...]
    kv_dtype: str = "model"

    @classmethod
    def of(
        cls,
        model: Model,
        batch: int | None = None,
        context: int | None = None,
        dtypes: Sequence[str] = (),
        kv_dtype: str | None = None,
    ) -> "Workload":
        bounded("batch", [batch], 1, MAX_BATCH)
        if context is None:
            context = _default_context(model)
        own = model.layers[0].dtype
        wanted = set(map(dtype_name, dtypes))
        if not wanted:
            wanted = set(DTYPES) if own == "fp32" else {own}  # engines serve an fp32 checkpoint in 16 bits
        kv_dtype = _kv_dtype(model, kv_dtype)
        if kv_dtype in kv_formats.SIXTEEN_BITS:
            wanted = wanted & {"fp32", kv_dtype} if dtypes or own == kv_dtype else {"fp32"}
            if not wanted:
                raise InputError(f"a KV cache in {kv_dtype} goes with {kv_dtype} or fp32")
        elif kv_dtype in KV_DTYPES[1:]:
            wanted.discard("fp32")
            if not wanted:
                raise InputError("an fp8 KV cache goes with bf16 or fp16, not with fp32")
        ordered = tuple(dtype for dtype in DTYPES if dtype in wanted)
        return cls(model, batch or DEFAULT_BATCH, min(context, MAX_LENGTH), ordered, kv_dtype)

    def load(self, layer: Layer) -> LayerLoad:
        if not layer.name.startswith("vision"):
            return LayerLoad(layer, self.batch, self.context)
        # A language model's batch counts requests, and few of them bring an image in any one step.
        images = min(self.batch, 2) if any(other.causal for other in self.model.layers) else self.batch
        return LayerLoad(layer, images, layer.length or min(self.context, _LARGEST_IMAGE))

    def cases(self, only: Sequence[str] = ()) -> Selection:
        """`only` holds kinds of layer, phases, or pairs such as `full/decode`."""
        selection: Selection = {}
        for layer in self.model.layers:
            for phase, source in _SOURCES.items():
                for dtype in self.dtypes:
                    try:
                        for case in source(self.load(replace(layer, dtype=dtype))):
                            for form in self._forms(case) if layer.causal and phase != "training" else [case]:
                                selection.setdefault(form, f"{layer.name}/{phase}")
                    except InputError as error:
                        raise InputError(f"{self.model.name}: at this batch and context, {error}") from None
        names = {family: {family, *family.split("/")} for family in selection.values()}
        wanted = {one_of("family", word, sorted(set().union(*names.values()))) for word in only}
        return {case: family for case, family in selection.items() if not wanted or wanted & names[family]}

    def _forms(self, case: Case) -> list[Case]:
        """On an fp8 cache some kernels take Q as it is, and some take it in fp8 too."""
        if self.kv_dtype in ("model", case.dtype):
            return [case]
        if self.kv_dtype in kv_formats.BUILT_IN:
            if self.kv_dtype == kv_formats.MLA and not case.latent:  # MLA's prefill reads no cache
                return [case]
            # No format is judged with new keys to append, or with rows that are not whole.
            is_stored = not (case.append or {"inner", "unaligned"} & {*case.views[1:3]})
            return [case.but(kv_format=self.kv_dtype)] if is_stored else []
        plain = case.but(values="normal", logits=None) if case.shapes_logits else case  # fp8 cannot hold those
        return [plain.but(fp8=kind, e5m2=self.kv_dtype == "fp8_e5m2") for kind in ("kv", "qkv")]

    def notes(self) -> Iterator[str]:
        """Where the cases stop short of the model."""
        model = self.model
        context = self.context
        yield from (f"not covered: {gap}" for gap in model.not_covered)
        if model.dtype_assumed:
            yield f"the config names no dtype, so the cases are in {', '.join(self.dtypes)}; --dtype chooses"
        if context < model.context:
            further = "which is the limit of a case" if context == MAX_LENGTH else "and --context goes further"
            yield f"the model takes {model.context:,} tokens; the cases stop at {context:,}, {further}"
        elif context > model.context and not all(layer.length for layer in model.layers):
            yield f"the model takes only {model.context:,} tokens, and the cases go on to {context:,}"
        for load in map(self.load, model.layers):
            layer = load.layer
            if layer.span and layer.span >= load.context:
                yield f"the {layer.name} layers see {layer.span:,} keys, so at this context they hide none"
            if layer.prefills and load.longest_prefill < load.context:
                yield f"prefill of the {layer.name} layers stops at {load.longest_prefill:,}, the limit of a case"


def _default_context(model: Model) -> int:
    """Past every window, chunk and list of keys, or they would hide nothing."""
    context = DEFAULT_CONTEXT
    for layer in model.layers:
        if span := layer.span or layer.topk:
            context = max(context, span + 256)
    return min(context, model.context)


def _check_head_dims(model: Model, name: str) -> None:
    for layer in model.layers:
        reads_the_cache = layer.decodes if name == kv_formats.MLA else layer.causal
        if reads_the_cache and (reason := kv_formats.why_not_head_dim(name, layer.d)):
            raise InputError(f"{model.name}: {reason}")


def _kv_dtype(model: Model, given: str | None) -> str:
    word = (given or model.kv_dtype).strip().lower().removeprefix("torch.")
    word = (_KV_SPELLINGS | kv_formats.ALIASES).get(word, word)
    kv_dtype = one_of("kv-dtype", word, ("auto", *KV_DTYPES, *kv_formats.BUILT_IN))
    if kv_dtype == "auto":
        kv_dtype = model.kv_dtype
    if kv_dtype != "model" and not any(layer.decodes for layer in model.layers):
        raise InputError(f"{model.name} does not decode, so it has no KV cache to store in {kv_dtype}")
    if kv_dtype in kv_formats.BUILT_IN:
        _check_head_dims(model, kv_dtype)
    return kv_dtype
