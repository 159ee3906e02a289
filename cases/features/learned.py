"""The bias or the sinks require grad. The `learned-grad` clause judges that gradient."""

from attn_conformance.cases.drawing import Draw
from attn_conformance.cases.feature import Feature
from attn_conformance.cases.fields import Fields
from attn_conformance.cases.syntax import bounded, choice
from attn_conformance.cases.user_input import InputError

LEARNED = ("bias", "sinks")


def _check(case: Fields) -> None:
    if not getattr(case, str(case.learned)):
        raise InputError(f"learned={case.learned} needs {case.learned}")
    bounded("with learned, heads x queries x keys", [case.scores], 0, 2**24)


def _draw(draw: Draw) -> str | None:
    given = [name for name in LEARNED if draw.fields[name]]
    return draw.pick(*given) if given and draw.now_and_then("learned", 50) else None


FEATURE = Feature(
    "learned",
    choice("learned", LEARNED),
    check=_check,
    not_with=("fp8", "append", "shared"),
    draw=_draw,
    words={"learned": "gradient of a bias or of sinks"},
    option="backward",
    optional=lambda case: True,
    diagnoses=("learned-grad-dropped", "learned-grad-scaled"),
)
