"""`Model` and `Layer`: what a model asks of an attention kernel."""

from dataclasses import dataclass, field, replace

from attn_conformance.cases.user_input import InputError


@dataclass(frozen=True)
class Layer:
    """One kind of attention layer. The fields from `heads` to `topk` mean what they mean in a case."""

    name: str
    count: int
    heads: int
    kv_heads: int
    d: int
    dv: int
    dtype: str
    scale: float | None = None
    causal: bool = True
    window: tuple[int | None, int | None] | None = None
    chunk: int | None = None
    softcap: float | None = None
    sinks: bool = False
    alibi: bool = False
    latent: bool = False
    topk: int | None = None
    dropout: float | None = field(default=None, compare=False)
    """In training only."""
    prefills: bool = True
    """Whether prefill and training run this form."""
    decodes: bool = True
    """Whether decode and draft tokens run this form."""
    length: int | None = None
    """The tokens in a sequence, where the model fixes them, as ViT does."""

    @property
    def span(self) -> int | None:
        """How far back a query sees, its own key included, if a window or a chunk limits that."""
        return self.window[0] + 1 if self.window and self.window[0] is not None else self.chunk

    @property
    def terms(self) -> str:
        """A case id without its lengths, such as `h=28/4,d=128,dtype=bf16,causal=br,window=4095:`."""
        values = {
            "h": self.heads if self.heads == self.kv_heads else f"{self.heads}/{self.kv_heads}",
            "d": self.d,
            "dtype": self.dtype,
            "dv": self.dv != self.d and self.dv,
            "causal": self.causal and "br",
            "window": self.window and ":".join("" if side is None else str(side) for side in self.window),
            "chunk": self.chunk,
            "scale": self.scale,
            "softcap": self.softcap,
            "alibi": int(self.alibi),
            "sinks": int(self.sinks),
            "latent": int(self.latent),
            "topk": self.topk,
        }
        return ",".join(f"{key}={value}".removesuffix(".0") for key, value in values.items() if value)


@dataclass(frozen=True)
class Model:
    name: str
    layers: tuple[Layer, ...]
    context: int
    """The most tokens in a sequence. It may be past the limit of a case."""
    not_covered: tuple[str, ...] = ()
    """What `layers` leaves out, a line for each, to show to the user."""
    dtype_assumed: bool = False
    kv_dtype: str = "model"
    """That of the KV cache: the model's own, or `fp8`."""


def on_one_rank(layer: Layer, tp: int) -> Layer:
    """The heads that each of `tp` tensor-parallel ranks gets. With fewer KV heads than ranks, each gets a copy."""

    def splits(ranks: int) -> bool:
        return layer.heads % ranks == 0 and (layer.kv_heads % ranks == 0 or ranks % layer.kv_heads == 0)

    if not splits(tp):
        valid = ", ".join(str(ranks) for ranks in range(1, layer.heads + 1) if splits(ranks))
        raise InputError(
            f"tp={tp} does not divide {layer.heads} query heads and {layer.kv_heads} KV heads; choose from {valid}"
        )
    return replace(layer, heads=layer.heads // tp, kv_heads=max(layer.kv_heads // tp, 1))
