"""From a call's arguments, as another library names and spells them, to our keywords."""

from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_conformance.cases.user_input import InputError
from attn_conformance.direct.keywords import INPUTS, KEYWORDS, RESULTS, Given, scalar
from attn_conformance.direct.library_names import SYNONYMS, TOPICS

# The first of these keywords that a call has tells its layout.
_LAYOUT_OF = {"block_table": "paged", "kv_lens": "cache", "cu_seqlens_k": "varlen", "seqused_k": "cache"}
# SDPA and JAX have none of these, and the libraries that do put the diagonal at the bottom right.
_OF_BOTTOM_RIGHT = {"softmax_scale", "sm_scale", "window_size", "window_left", "window_size_left", "window_size_right"}
_OF_BOTTOM_RIGHT |= {"window", "window_right", "sliding_window", "sliding_window_size", "s_aux"}
# Only cuDNN and JAX have these, and theirs is at the top left.
_OF_TOP_LEFT = {"use_causal_mask", "local_window_size", "sliding_window_length"}
_OF_TOP_LEFT |= {"diagonal_band_left_bound", "diagonal_band_right_bound"}
# The objects that xformers takes as `attn_bias` for a causal mask, with their alignment.
_CAUSAL_BIASES = {"LowerTriangularMask": "tl", "LowerTriangularFromBottomRightMask": "br"}
# For a name that gives one side of the window: that side, and how many more keys than ours it counts.
_WINDOW_SIDES = {
    "window_left": (0, 0),
    "window_size_left": (0, 0),
    "sliding_window_size": (0, 0),
    "sliding_window_length": (0, 1),
    "diagonal_band_left_bound": (0, 1),
    "window_right": (1, 0),
    "window_size_right": (1, 0),
    "diagonal_band_right_bound": (1, 0),
}


class Doubt(NamedTuple):
    """Libraries disagree on a name. The likelier meaning was taken, and a failure may come from that."""

    changes: Given  # to our keywords, for the other meaning
    meaning: str  # completes "the results are right if"
    flag: str  # that tells `check` so
    keyword: str  # that tells `watch` so


def topic_of(name: str) -> str | None:
    """What an argument says something of, or None if its name is not known."""
    return name if name in (*INPUTS, *RESULTS, *KEYWORDS) else TOPICS.get(name)


class Translation:
    """`given` is the call in our terms. The keywords in `settled` override all that the arguments say of them."""

    def __init__(self, arguments: Mapping[str, Any], settled: Given) -> None:
        self.given = dict(settled)
        self.doubts = list[Doubt]()
        self._settled = settled
        self._names = {name for name, value in arguments.items() if value is not None}
        self._unread = {name: arguments[name] for name in arguments if name in self._names}
        for name in self._names:
            if topic_of(name) in settled:
                del self._unread[name]

        self._read_plain_names()
        self._read_causal()
        self._read_window()
        self._read_alignment()
        self._read_masks()
        self._fit_shapes()
        self.doubts = [doubt for doubt in self.doubts if settled.keys().isdisjoint(doubt.changes)]
        self.given = {name: value for name, value in self.given.items() if value is not None}

    def _set(self, keyword: str, value: Any, *, source: str) -> None:
        if keyword in self._settled:
            return
        if keyword in self.given and not _are_equal(self.given[keyword], value):
            raise InputError(f"{keyword} is ambiguous: {source} disagrees with another name for it; give one alone")
        self.given[keyword] = value

    def _take(self, topic: str) -> dict[str, Any]:
        names = [name for name in self._unread if topic_of(name) == topic]
        return {name: self._unread.pop(name) for name in names}

    def _read_plain_names(self) -> None:
        for name in [*self._unread]:
            keyword = SYNONYMS.get(name, name)
            if topic_of(keyword) != keyword or keyword in ("window", "mask", "bias", "valid_keys", "valid_queries"):
                continue
            value = self._unread.pop(name)
            if keyword == "cu_seqlens":
                self.given.setdefault("cu_seqlens_q", value)
                self.given.setdefault("cu_seqlens_k", value)
            elif keyword not in ("softcap", "chunk") or scalar(name, value) != 0:  # for those two, 0 means off
                self._set(keyword, value, source=name)
        if self._unread.pop("use_fp16_qk_reduction", False):
            self._set("precision", "scores16", source="use_fp16_qk_reduction")
        for keyword, layout in _LAYOUT_OF.items():
            if keyword in self.given:
                self.given.setdefault("layout", layout)
        if self.given.get("layout", "bshd") in ("bshd", "bhsd"):  # whose shapes say this already
            self.given.pop("max_seqlen_q", None)
            self.given.pop("max_seqlen_k", None)

    def _read_causal(self) -> None:
        bias_class = type(self._unread.get("attn_bias")).__name__
        if bias_class in _CAUSAL_BIASES:
            del self._unread["attn_bias"]
            self._set("causal", True, source=bias_class)
            self._set("align", _CAUSAL_BIASES[bias_class], source=bias_class)
        switches = self._take("causal")
        kind = scalar("custom_mask_type", switches.pop("custom_mask_type", 0))
        if kind not in (0, 1, 2):
            raise InputError(f"custom_mask_type is 0, 1 or 2 in xformers, not {kind}")
        if kind:
            self._set("causal", True, source="custom_mask_type")
            self._set("align", "tl" if kind == 1 else "br", source="custom_mask_type")
        for name, value in switches.items():
            if not scalar("causal", value):
                self._names.remove(name)
                continue
            self._set("causal", True, source=name)
            if name == "use_causal_mask_bottom_right":
                self._set("align", "br", source=name)

    def _read_alignment(self) -> None:
        for name, value in self._take("align").items():
            corner = str(value).rpartition(".")[2].upper()
            if corner not in ("TOP_LEFT", "BOTTOM_RIGHT"):
                raise InputError(f"{name} is TOP_LEFT or BOTTOM_RIGHT in cuDNN, not {value!r}")
            self._set("align", "tl" if corner == "TOP_LEFT" else "br", source=name)
        if "align" in self.given:
            return
        if self._names & _OF_TOP_LEFT:
            self.given["align"] = "tl"
        elif "is_causal" in self._names:
            # SDPA and JAX mean the top left. Kernels for packed or cached keys borrow the name for the bottom right.
            is_dense = self.given.keys().isdisjoint(_LAYOUT_OF)
            as_in_sdpa = is_dense and self._names.isdisjoint(_OF_BOTTOM_RIGHT)
            self.given["align"] = "tl" if as_in_sdpa else "br"
            other = "br" if as_in_sdpa else "tl"
            meaning = f"is_causal puts the diagonal at the {'bottom right' if as_in_sdpa else 'top left'}"
            self.doubts.append(Doubt({"align": other}, meaning, f"--align {other}", f'align="{other}"'))

    def _read_window(self) -> None:
        window: list[Any] = [None, None]
        for name, value in self._take("window").items():
            for side, keys in enumerate(self._window_sides(name, value)):
                if keys is not None and window[side] not in (None, keys):
                    raise InputError(f"window is ambiguous: {name} disagrees with another name for it; give one alone")
                if keys is not None:
                    window[side] = keys
        if window != [None, None]:
            self.given["window"] = tuple(window)

    def _window_sides(self, name: str, value: Any) -> list[Any]:
        """The keys that stay visible before and after a query's own, or None for all."""
        value = value.tolist() if isinstance(value, Tensor) else value
        if isinstance(value, tuple | list) and len(value) == 2 and name not in _WINDOW_SIDES:
            return [None if side == -1 else side for side in value]
        if isinstance(value, tuple | list) and len(value) == 1:
            value = value[0]
        count = scalar(name, value)
        if count == -1 or (count == 0 and name in ("sliding_window", "sliding_window_size")):
            return [None, None]
        if name == "local_window_size":
            return [count, count]
        if name == "sliding_window":
            self._doubt_window(name, (count, count))
            return [count - 1, count - 1]
        if name not in _WINDOW_SIDES:
            raise InputError(f"{name}={count} may count the query's own key or not; give window as (left, right)")
        if name == "sliding_window_size":
            self._doubt_window(name, (count - 1, None))
        side, surplus = _WINDOW_SIDES[name]
        return [None, count - surplus] if side else [count - surplus, None]

    def _doubt_window(self, name: str, window: tuple[int, int | None]) -> None:
        left, right = window
        meaning = f"{name} keeps {left} keys before a query's own"
        flag = f"--window {left}:{'' if right is None else right}"
        self.doubts.append(Doubt({"window": window}, meaning, flag, f"window={window}"))

    def _read_masks(self) -> None:
        """Every mask and bias applies, so they are joined into one of each."""
        terms = {}
        for name, value in self._take("bias").items():
            terms[name] = _tensor(name, value)
            if not terms[name].is_floating_point():
                raise InputError(f"{name} is added to the logits, so it must be floating point, not {value.dtype}")
        masks = self._take("mask")
        if "custom_mask" in masks and "causal" not in self._settled:  # in FlashInfer it takes the place of causal
            self.given.pop("causal", None)
        for name, value in masks.items():
            terms[name] = self._score_mask(name, _tensor(name, value))
        for name, value in self._take("valid_keys").items():
            terms[name] = self._padding(name, value, of="k")[:, None, None, :]
        for name, value in self._take("valid_queries").items():
            terms[name] = self._padding(name, value, of="q")[:, None, :, None]
        for keyword, value in _joined(terms).items():
            if value is not None and keyword in self._settled:
                value = _joined({"settled": self._settled[keyword], "read": value})[keyword]
            if value is not None:
                self.given[keyword] = value
        if "key_padding_mask" in terms:
            self._doubt_padding(terms)

    def _score_mask(self, name: str, mask: Tensor) -> Tensor:
        if name == "mask" and mask.dtype != torch.bool:
            raise InputError(f"mask must be bool, not {mask.dtype}; pass an additive mask as bias")
        if name == "custom_mask" and mask.ndim == 1:
            raise InputError("custom_mask is flattened; give it as mask, with the axes [B, Hq, Sq, Sk]")
        if name != "attention_mask":
            return mask if mask.is_floating_point() else mask.bool()
        # That of a tokenizer is [B, Sk], with 1 for each real token, in any dtype.
        is_padding = mask.ndim == 2 and len(mask) == len(self.given["q"])
        is_additive = mask.is_floating_point() and not (is_padding and _holds_ones_and_zeros(mask))
        mask = mask if is_additive else mask.bool()
        return mask[:, None, None, :] if is_padding else mask

    def _padding(self, name: str, value: Any, *, of: str) -> Tensor:
        """As [B, S]: True for each real token, or else what is added to its logits."""
        tokens = self.given[of]
        if not self.given.keys().isdisjoint(_LAYOUT_OF) or getattr(tokens, "ndim", 0) != 4:
            raise InputError(f"{name} describes a padded batch, so it needs the layout bshd or bhsd")
        if not name.endswith(("_mask", "_keys", "_queries")):
            return self._before_lengths(name, value, tokens)
        mask = _tensor(name, value)
        if mask.ndim != 2:
            raise InputError(f"{name} must be [B, S], not {tuple(mask.shape)}")
        if mask.is_floating_point() and not _holds_ones_and_zeros(mask):
            return mask
        mask = mask.bool()
        if name == "key_padding_mask":
            return max(~mask, mask, key=_likeness_to_real_tokens)
        return ~mask if name in ("padded_keys", "src_key_padding_mask") else mask

    def _before_lengths(self, name: str, value: Any, tokens: Tensor) -> Tensor:
        """cuDNN and JAX give the length of each sequence of a padded batch."""
        is_positional = self.given.get("causal") or "window" in self.given
        if is_positional and self.given.get("align") == "br":
            raise InputError(f"with {name}, the bottom right differs by sequence; pack them, in the layout varlen")
        self.given.setdefault("align", "tl")
        layout = self.given.setdefault("layout", "bhsd" if name.startswith("seq_len") else "bshd")
        positions = torch.arange(tokens.shape[2 if layout == "bhsd" else 1], device=tokens.device)
        return positions < torch.as_tensor(value, device=tokens.device).reshape(-1, 1)

    def _doubt_padding(self, terms: dict[str, Tensor]) -> None:
        """True marks the padding in PyTorch, and the real keys in flash-attn."""
        real = terms["key_padding_mask"]
        if real.is_floating_point() or real.all(3).any():  # the other meaning would leave a sequence with no key
            return
        changes = _joined(terms | {"key_padding_mask": ~real})
        flag = "--name valid_keys=key_padding_mask if True keeps a key, or --name padded_keys=key_padding_mask"
        meaning = "True and False in key_padding_mask are the other way round"
        self.doubts.append(Doubt(changes, meaning, flag, "a wrapper that takes it as mask, in which True keeps"))

    def _fit_shapes(self) -> None:
        """Drops the axes that some libraries have, and we do not."""
        given = self.given
        tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
        if "sinks" in tensors and tensors["sinks"].ndim == 4:  # cuDNN's is [1, Hq, 1, 1]
            given["sinks"] = tensors["sinks"].flatten()
        if "lse" in tensors and tensors["lse"].ndim == 4:  # cuDNN's is [B, Hq, Sq, 1]
            given["lse"] = tensors["lse"].squeeze(3)
        slopes = tensors.get("alibi_slopes")
        if slopes is not None and slopes.ndim == 2 and len(slopes) and (slopes == slopes[0]).all():
            given["alibi_slopes"] = slopes[0]
        if given.get("layout") in ("paged", "cache") and "q" in tensors and tensors["q"].ndim == 4:
            # flash-attn's queries for a cache are [B, Sq, Hq, D], and ours are packed.
            batch, queries = tensors["q"].shape[:2]
            given.setdefault("cu_seqlens_q", [n * queries for n in range(batch + 1)])
            for name in tensors.keys() & {"q", "out", "dout", "dq", "k_new", "v_new"}:
                given[name] = tensors[name].flatten(0, -3)
            if "lse" in tensors and tensors["lse"].ndim == 3:
                given["lse"] = tensors["lse"].transpose(0, 1).flatten(1)


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.shape == other.shape and bool((one == other).all())
    return not isinstance(one, Tensor) and not isinstance(other, Tensor) and bool(one == other)


def _tensor(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise InputError(f"{name} must be a torch tensor, not {type(value).__name__}")
    return value


def _holds_ones_and_zeros(mask: Tensor) -> bool:
    """Zeros alone are an additive mask that hides nothing."""
    return bool(((mask == 0) | (mask == 1)).all() and mask.any())


def _likeness_to_real_tokens(real: Tensor) -> tuple[bool, bool, int]:
    """A batch has no empty sequence, is padded to its longest, and is more real tokens than padding."""
    return bool(real.any(1).all()), bool(real.all(1).any()), int(real.sum())


def _joined(terms: Mapping[str, Tensor]) -> dict[str, Tensor | None]:
    """Our `mask` and `bias`, from boolean masks and additive ones."""
    try:
        torch.broadcast_shapes(*(term.shape for term in terms.values()))
    except RuntimeError:
        shapes = ", ".join(f"{name} {tuple(term.shape)}" for name, term in terms.items())
        raise InputError(f"the masks do not broadcast to one [B, Hq, Sq, Sk]: {shapes}") from None
    masks = [term for term in terms.values() if not term.is_floating_point()]
    biases = [term for term in terms.values() if term.is_floating_point()]
    if len(biases) > 1:  # a sum in their own dtype would round, or overflow
        biases = [bias.double() for bias in biases]
    return {
        "mask": reduce(torch.logical_and, masks) if masks else None,
        "bias": reduce(torch.add, biases) if biases else None,
    }
