"""A user's K and V as the rows of a stored format. Only the rows that some sequence owns are ever decoded."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from attn_conformance.backends.formats import name_of, values_of_rows
from attn_conformance.cases import kv_formats
from attn_conformance.cases.tensors import TORCH_DTYPES
from attn_conformance.cases.user_input import InputError

_SIXTEEN_BITS = {TORCH_DTYPES[name]: name for name in kv_formats.SIXTEEN_BITS}


class StoredRows:
    """Takes the rows out of a call, and leaves blanks that are shaped like their values for the checks of shapes."""

    def __init__(self, tidy: dict[str, Any]) -> None:
        self._format = tidy["kv_format"]
        name = name_of(self._format)
        self.latent = is_latent(tidy)
        self._rows = {name: tidy[name] for name in ("k" if self.latent else "kv")}

        widths = {}
        for key, rows in self._rows.items():
            if not rows.ndim:
                raise InputError(f"{key} must hold rows [..., W], and has no axis")
            one_row = rows[(slice(1),) * (rows.ndim - 1)]
            widths[key] = values_of_rows(self._format, one_row, key).shape[-1]
        d = tidy["q"].shape[-1:]
        if (widths["k"],) != d:
            found = f"k's rows of {tidy['k'].shape[-1]:,} decode to a head dim of {widths['k']:,}"
            raise InputError(f"in this kv_format {found}, but q has shape {tuple(tidy['q'].shape)}")
        if self.latent:
            widths["v"] = _latent_width(name, tidy)

        self._width_of_v = widths["v"]
        dtype = tidy["q"].dtype if tidy["q"].itemsize > 1 else torch.bfloat16
        for key, width in widths.items():
            rows = self._rows.get(key, self._rows["k"])
            tidy[key] = rows.new_zeros((), dtype=dtype).expand(*rows.shape[:-1], width)
        tidy["kv_format"] = name

    @property
    def to_pack(self) -> dict[str, Tensor]:
        """As bytes if they are fp8, which not every version of torch can index."""
        return {name: x.view(torch.uint8) if x.itemsize == 1 else x for name, x in self._rows.items()}

    def values(self, packed: dict[str, Any]) -> dict[str, Tensor]:
        own = {name: packed[name].view(rows.dtype) for name, rows in self._rows.items()}
        values = {name: values_of_rows(self._format, rows, name) for name, rows in own.items()}
        if self.latent:
            values["v"] = values["k"][..., : self._width_of_v]
        return values


def _latent_width(name: str, tidy: dict[str, Any]) -> int:
    if name == kv_formats.MLA:
        return kv_formats.MLA_DIMS[1]
    if "out" not in tidy:
        raise InputError("with latent=True, out must say how many columns of k are v")
    return tidy["out"].shape[-1]


def has_rows(tidy: dict[str, Any]) -> bool:
    return "kv_format" in tidy and name_of(tidy["kv_format"]) not in kv_formats.SIXTEEN_BITS


def is_scaled(given: Mapping[str, Any]) -> bool:
    """The same, once `kv_format` is a name."""
    return "kv_format" in given and kv_formats.FORMATS[given["kv_format"]].is_scaled


def is_latent(tidy: dict[str, Any]) -> bool:
    return bool(tidy.get("latent")) or name_of(tidy["kv_format"]) == kv_formats.MLA


def name_16_bits(tidy: dict[str, Any]) -> None:
    """K and V in 16 bits beside a Q in float32 need no `kv_format`, since their dtype says it."""
    found = _SIXTEEN_BITS.get(tidy["k"].dtype)
    if "kv_format" in tidy and name_of(tidy.pop("kv_format")) != found:
        raise InputError(f"k has dtype {tidy['k'].dtype}, which is not what kv_format says")
    if found and tidy["q"].dtype == torch.float32:
        tidy["kv_format"] = found
