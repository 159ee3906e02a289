"""`watch(model)`: the calls that a transformers model makes through its attention interface."""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_conformance.cases.models import interface
from attn_conformance.cases.user_input import InputError
from attn_conformance.direct.keywords import Given
from attn_conformance.direct.layer_masks import Request, Requests, visibility
from attn_conformance.direct.spying import eagerly


class LayerCall(NamedTuple):
    name: str  # of the layer, in the model
    read: Callable[[], Given]  # raises an InputError if the call cannot be judged


def is_transformers_model(watched: Any) -> bool:
    """Or a module that wraps one, as PEFT and `torch.compile` do."""
    if not isinstance(watched, torch.nn.Module) or "transformers.modeling_utils" not in sys.modules:
        return False
    return any(
        isinstance(each, sys.modules["transformers.modeling_utils"].PreTrainedModel) for each in watched.modules()
    )


class _LayerSpy:
    def __init__(self, model: Any, observer: Callable[[LayerCall], None], ignored: Collection[str]) -> None:
        self.names = {module: name for name, module in model.named_modules()}
        self.observer = torch.compiler.disable(observer)
        self.ignored = ignored
        self.requests = Requests()
        self.outside = ExitStack()  # compiled code runs eagerly, but for what an attention function has compiled
        self._depth = 0  # of the forward passes of whole models that are under way
        self._attending = False
        self._calls = 0
        self._calls_before: dict[Any, int] = {}

    def mask(self, function: Any, /, **asked: Any) -> Any:
        made = function(**asked)
        (self.requests.within if self._depth else self.requests.ahead).append(Request.under_way(asked, made))
        return made

    def attention(self, call: interface.AttentionCall) -> Any:
        if self._attending:  # a user's function has handed the call on to another
            return call.make()
        q, k, v = (call.arguments[name].detach().clone() for name in ("query", "key", "value"))  # it may write to them
        self._attending = True
        self.outside.close()
        try:
            returned = call.make()
        finally:
            self._attending = False
            self.outside.enter_context(eagerly())
        name = self.names.get(call.arguments["module"])
        if name is not None:
            self._calls += 1
            self.observer(LayerCall(name, lambda: self._read(call, q, k, v, returned[0])))
        return returned

    def model_starts(self, *_: Any) -> None:
        self._depth += 1

    def model_ends(self, *_: Any) -> None:
        self._depth -= 1
        if not self._depth:
            self.requests.clear()

    def layer_starts(self, module: Any, *_: Any) -> None:
        self._calls_before[module] = self._calls

    def layer_ends(self, module: Any, *_: Any) -> None:
        """A layer that attends by itself must not pass for judged."""
        kind = type(module).__name__
        if self._calls_before.pop(module, None) != self._calls or kind in self.ignored:
            return

        def unseen() -> Given:
            raise InputError(f"{kind} does not use the attention interface; to leave it out, pass ignore={[kind]}")

        self._calls += 1  # so that a layer around this one is not named too
        self.observer(LayerCall(self.names[module], unseen))

    def _read(self, attention: interface.AttentionCall, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> Given:
        call = attention.arguments
        if unknown := sorted(attention.not_understood().difference(self.ignored)):
            advice = f"if that cannot change the answer, pass ignore={unknown}"
            raise InputError(f"what {' or '.join(unknown)} means is not known; {advice}")
        if torch.is_autocast_enabled(q.device.type):  # which narrows the inputs after we have seen them
            q, k, v, out = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v, out))
        shape = len(q), q.shape[2], q.shape[1], v.shape[3]
        if out.shape not in (shape, (*shape[:2], shape[2] * shape[3])):  # the layer merges the heads anyway
            raise InputError(f"it returned an output of shape {tuple(out.shape)}, which is not [B, Sq, H, Dv]")
        visible, bias = visibility(call, self.requests)
        if call.get("position_bias") is not None:
            learned = call["position_bias"].detach()
            bias = learned if bias is None else bias + learned

        # Implementations differ on a row with no keys, and no later layer reads it. NaN there would spread.
        out = out.detach().reshape(shape).transpose(1, 2)
        out = out.where(visible.any(-1, keepdim=True) | ~out.isfinite(), 0)
        sinks = interface.sinks_of(call)
        given = {"q": q, "k": k, "v": v, "out": out, "layout": "bhsd", "bias": bias, **_as_keywords(visible, q, k)}
        given |= {"scale": call.get("scaling"), "softcap": call.get("softcap"), "dropout_p": call.get("dropout")}
        given["sinks"] = None if sinks is None else sinks.detach().flatten()
        if attention.function is attention.eager:
            given["precision"] = "scores16"  # it multiplies Q and K in their own dtype
        return {name: value for name, value in given.items() if value is not None}


def _as_keywords(visible: Tensor, q: Tensor, k: Tensor) -> dict[str, Any]:
    """Causal masking is named where it holds, so that a diagnosis can tell it from the rest of the mask."""
    queries = q.shape[2]
    keys = k.shape[2]
    causal = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
    if visible.all():
        return {}
    if (visible == causal).all():
        return {"causal": True}
    return {"mask": visible, "causal": queries > 1 and not (visible & ~causal).any().item()}


@contextmanager
def layer_spy(model: Any, observer: Callable[[LayerCall], None], ignored: Collection[str]) -> Iterator[None]:
    from transformers import PreTrainedModel

    if reason := interface.why_too_old():
        raise InputError(f"watch cannot follow this model's layers; {reason}")
    spy = _LayerSpy(model, observer, ignored)
    models = [each for each in model.modules() if isinstance(each, PreTrainedModel)]
    with ExitStack() as stack, spy.outside:
        for module in models:
            stack.enter_context(module.register_forward_pre_hook(spy.model_starts))
            stack.enter_context(module.register_forward_hook(spy.model_ends, always_call=True))
        for module in filter(interface.is_attention_layer, model.modules()):
            stack.enter_context(module.register_forward_pre_hook(spy.layer_starts))
            stack.enter_context(module.register_forward_hook(spy.layer_ends))
        stack.enter_context(interface.intercepted(attention=spy.attention, mask=spy.mask))
        spy.outside.enter_context(eagerly())
        yield
