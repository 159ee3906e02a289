"""Reading a whole `config.json`: its dtype, its language model and its vision tower."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from attn_conformance.cases.case import dtype_name
from attn_conformance.cases.models import omissions
from attn_conformance.cases.models.architectures import ARCHITECTURES, COMPOSITES
from attn_conformance.cases.models.config import Config
from attn_conformance.cases.models.model import Model
from attn_conformance.cases.models.stack import read_stack
from attn_conformance.cases.user_input import InputError


def read_config(name: str, values: Mapping[str, Any], tp: int) -> Model:
    config = Config(values)
    model_type = config.word("model_type")
    if not model_type:
        raise InputError("it has no model_type; give the config.json of a transformers model")
    composite = COMPOSITES.get(model_type)
    # Older Qwen-VL files keep the language model's keys at the top.
    flat = not composite or (model_type in ("qwen2_vl", "qwen2_5_vl") and not values.get("text_config"))
    traced = not composite and model_type not in ARCHITECTURES
    text = config if flat else config.nested("text_config")
    if not text.values:
        raise InputError(f"a {model_type} config needs a text_config")

    notes = list(omissions.left_out_of_model(config, model_type))
    named = _named_dtype(config) or _named_dtype(config.nested("text_config") if traced else text)
    quantised = model_type == "gpt_oss" or values.get("quantization_config")
    dtype = named or ("bf16" if quantised else "fp32")
    text_type = _part_type(text, model_type, composite.text) if composite else model_type
    model = _language_model(text, text_type, dtype, tp)
    layers = model.layers
    notes = [*model.not_covered, *notes]
    if composite:
        try:
            vision = config.nested("vision_config")
            if not vision.values:
                raise InputError("the config has no vision_config")
            tower = read_stack(vision, _part_type(vision, model_type, composite.vision), dtype, tp)
            layers = layers + tower.layers
            notes = [*notes, *tower.not_covered]
        except InputError as error:
            notes.append(f"the vision tower: {error}")
    kv_dtype = "fp8" if omissions.has_fp8_cache(config) else "model"
    return Model(name, layers, model.context, tuple(notes), dtype_assumed=named is None, kv_dtype=kv_dtype)


def _language_model(config: Config, model_type: str, dtype: str, tp: int) -> Model:
    """The table needs no library and takes no time, so it comes first."""
    if model_type in ARCHITECTURES:
        return read_stack(config, model_type, dtype, tp)
    if not find_spec("transformers"):
        raise omissions.unread_type(config, model_type, "pip install transformers, which can build it")
    from attn_conformance.cases.models import tracing  # which imports torch

    if not tracing.knows(model_type):
        raise omissions.unread_type(config, model_type, "the installed transformers does not know it")
    try:
        return tracing.trace({**config.values, "model_type": model_type}, dtype, tp)
    except tracing.Untraceable as error:
        raise omissions.unread_type(config, model_type, str(error)) from None


def _named_dtype(config: Config) -> str | None:
    word = config.word("dtype") or config.word("torch_dtype")
    return None if word in (None, "auto") else dtype_name(word)


def _part_type(part: Config, whole_type: str, default: str) -> str:
    named = part.word("model_type")
    return named if named and named != whole_type else default  # Qwen's parts repeat the type of the whole.
