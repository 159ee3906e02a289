"""The plain definition of attention that repro scripts carry. It shares no code with the oracle."""

from collections.abc import Mapping
from typing import Any

from jinja2 import Template

from attn_conformance import features
from attn_conformance.features.meaning import Meaning

_TEMPLATE = Template(
    '''\
def reference(sequences, kv_heads{% if parts %}, part=slice(None){% endif %}):
    """The right results in float64, for some sequences and KV heads. NaN stands for the rest."""
    shapes = {"out": (*q.shape[:2], v.shape[2]), "lse": (*q.shape[:2], 1)}
    {% if loss %}
    shapes.update(dq=q.shape, dk=k.shape, dv=v.shape)
    {% endif %}
    right = {name: q.new_full(shape, math.nan, dtype=torch.float64) for name, shape in shapes.items()}
    {% if learned %}
    right["d{{ learned }}"] = torch.zeros_like({{ learned }})
    {% endif %}
    {% if cache %}
    right.update(cached_k=k.double() * math.nan, cached_v=v.double() * math.nan)
    {% endif %}
    group = q.shape[1] // k.shape[1]
    for n, kv_head in itertools.product(sequences, kv_heads):
        rows = torch.tensor({{ rows }}, dtype=torch.int64, device=device)
        key = torch.arange(kv_lens[n], device=device)
        queries = sum(q_lens[:n]) + rows, slice(kv_head * group, (kv_head + 1) * group)
        keys, heads = (sum(kv_lens[:n]) + key, kv_head), queries[1]
        position = rows[:, None]{{ " + kv_lens[n] - q_lens[n]" if align == "br" }}
        qs, ks, vs = leaves = [x.double().requires_grad_() for x in (q[queries], k[keys], v[keys])]
        {% for statement in inputs %}
        {{ statement }}
        {% endfor %}
        {% if cache %}
        right["cached_k"][keys], right["cached_v"][keys] = ks.detach(), vs.detach()
        {% endif %}
        {% if per_score %}

        def mine(x):
            return x.expand(len(q_lens), q.shape[1], max(q_lens), -1)[n, heads, :, : len(key)][:, rows]

        {% endif %}
        s = torch.einsum("qhd,kd->hqk", qs, ks)
        {% for expression in logits %}
        s = {{ expression }}
        {% endfor %}
        {% for expression in hidden %}
        s = s.masked_fill({{ expression }}, -math.inf)
        {% endfor %}
        {% if parts %}
        s = s.masked_fill(~torch.isin(key, key[part]), -math.inf)
        {% endif %}
        {% for expression in softmax %}
        s = {{ expression }}
        {% if parts %}
        s[..., len(key) :] -= 0 if part.stop is None else math.inf  # only the last part has these
        {% endif %}
        {% endfor %}
        empty = s.isneginf().all(2, keepdim=True)
        lse = s.masked_fill(empty, 0).logsumexp(2, keepdim=True)
        p = (s - lse).exp()[..., : len(key)]
        {% for expression in weights %}
        p = {{ expression }}
        {% endfor %}
        out = (p @ vs).transpose(0, 1)
        lse = lse.masked_fill(empty, -math.inf).transpose(0, 1)
        right["out"][queries], right["lse"][queries] = out.detach(), lse.detach()
        {% if learned %}
        right["d{{ learned }}"] += torch.autograd.grad(out, {{ learned }}, dout[queries].double())[0]
        {% elif loss %}
        gradients = torch.autograd.grad({{ loss }}, leaves, d{{ loss }}[queries].double(), materialize_grads=True)
        right["dq"][queries], right["dk"][keys], right["dv"][keys] = gradients
        {% endif %}
    return right''',
    trim_blocks=True,
    lstrip_blocks=True,
)


def _hidden(meaning: Meaning, meanings: list[Meaning]) -> str:
    """What is out of a band's reach may have been opened again."""
    expression = meaning.script_hidden()
    closed = [each.script_closed() for each in meanings if each.widens]
    if not expression or not closed or meaning.reach(0) == (None, None):
        return expression
    return " & ".join([f"({expression})", *closed])


def source(
    options: Mapping[str, Any],
    loss: str = "",
    *,
    parts: bool = False,
    rows: str = "range(q_lens[n])",
    learned: str = "",
    cache: bool = False,
) -> str:
    """`loss` is "out" or "lse" for gradients, or with `learned` for the gradient of that option alone.

    With `parts`, the function can be held to some of the keys. With `cache`, it also gives what the cache must hold.
    """
    meanings = features.in_use(options)
    logits = [meaning.script_logits() for meaning in meanings]
    hidden = [_hidden(meaning, meanings) for meaning in meanings]
    softmax = [meaning.script_softmax() for meaning in meanings]
    weights = [meaning.script_weights() for meaning in meanings]
    return _TEMPLATE.render(
        loss=loss,
        learned=learned,
        cache=cache,
        parts=parts,
        rows=rows,
        align=options["align"],
        per_score=any("mine(" in expression for expression in (*logits, *hidden, *softmax, *weights)),
        inputs=[statement for meaning in meanings for statement in meaning.script_inputs()],
        logits=filter(None, logits),
        hidden=filter(None, hidden),
        softmax=filter(None, softmax),
        weights=filter(None, weights),
    )
