"""The formats that K and V can be stored in, as far as they are known without torch. `encodings.py` has their bits."""

from dataclasses import dataclass

from attn_conformance.cases.user_input import InputError, one_of

CUSTOM = "custom"  # in a case id: the kernel's own `KVFormat`
MLA = "fp8_ds_mla"
MLA_DIMS = (576, 512)


@dataclass(frozen=True, kw_only=True)
class Format:
    multiple: int = 1  # of the head dims that it takes
    block: int | None = None  # how many values share a scale; None for a whole row
    largest_code: float = 0.0  # 0 where the values are stored as they are, with no scale
    exact: bool = False  # 16 bits hold each code times its scale
    size: int = 0  # in bytes, of each `multiple` values
    extra: int = 0  # in bytes, of each row

    @property
    def is_scaled(self) -> bool:
        return self.largest_code > 0

    def has_rows_of(self, size: int) -> bool:
        if self.multiple == MLA_DIMS[0]:
            return size == self.size
        return size > self.extra and (size - self.extra) % self.size == 0

    @property
    def row_words(self) -> str:
        more = f", and {self.extra} more" if self.extra else ""
        return f"{self.size} for each {self.multiple} values{more}"


FORMATS = {
    "int8_per_token_head": Format(multiple=4, largest_code=127, size=4, extra=4),
    "fp8_per_token_head": Format(multiple=4, largest_code=448, size=4, extra=4),
    "mxfp8": Format(multiple=32, block=32, largest_code=448, exact=True, size=33),
    "nvfp4": Format(multiple=16, block=16, largest_code=6, exact=True, size=9),
    MLA: Format(multiple=576, block=128, largest_code=448, size=656),
    "q8_0": Format(multiple=32, block=32, largest_code=127, size=34),
    "q4_0": Format(multiple=32, block=32, largest_code=8, size=18),
    "bf16": Format(exact=True),
    "fp16": Format(exact=True),
    # Nothing is known of it, so its cases and its budget take the commonest block and the largest code above.
    CUSTOM: Format(block=32, largest_code=448),
}
BUILT_IN = tuple(name for name in FORMATS if name != CUSTOM)
SIXTEEN_BITS = tuple(name for name, kind in FORMATS.items() if not kind.is_scaled)
ALIASES = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "f16": "fp16", "int8": "int8_per_token_head"}


def format_name(given: object, choices: tuple[str, ...] = BUILT_IN) -> str:
    """`q8_0` for `Q8_0`, and `bf16` for `torch.bfloat16`."""
    word = str(given).strip().lower().removeprefix("torch.").replace("-", "_")
    if word == "fp8":
        raise InputError(
            "kv_format 'fp8' could be fp8_per_token_head, mxfp8 or fp8_ds_mla;"
            " fp8 with one scale for a tensor or a head takes k_scale and v_scale, and no kv_format"
        )
    return ALIASES.get(word) or one_of("kv_format", word, choices)


def gives_k_for_v(name: str | None) -> bool:
    """Whether only a kernel that says `latent` can take a latent case in it: `v` is then a copy of K's whole rows."""
    return name not in (None, MLA, *SIXTEEN_BITS)


def why_not_head_dim(name: str, width: int) -> str | None:
    multiple = FORMATS[name].multiple
    if name == MLA and width != MLA_DIMS[0]:
        return f"{MLA} holds rows of {MLA_DIMS[0]} values whose first {MLA_DIMS[1]} are V, and no head dim {width}"
    if width % multiple:
        return f"{name} holds head dims that are multiples of {multiple}, and no head dim {width}"
    return None
