"""Correct kernels. The suite must pass every one."""

from planted.declare import ALL, Design, declare
from planted.tiled import Style

DESIGNS = {
    "plain": Design(),
    "small-tiles": Design(layout="bhsd", align="tl", style=Style((64, 16), round_p=True)),
    "exp2": Design(layout="varlen", style=Style((128, 128), exp2=True, round_p=True)),
    "split-kv": Design(f"{ALL} splits", layout="varlen", align="tl", style=Style((256, 64), splits=4)),
    "paged": Design(f"{ALL} splits", layout="paged", style=Style((192, 80), splits=2, exp2=True, round_p=True)),
    "scores16": Design(f"{ALL} align", ("bf16", "fp16"), style=Style((256, 256), round_p=True, precision="scores16")),
    "scaled-q": Design(dtypes=("bf16", "fp16"), style=Style(round_p=True, precision="scores16", scale_first=True)),
    "tf32": Design(f"{ALL} align", ("fp32",), layout="varlen", style=Style((128, 128), precision="tf32")),
}
STYLES = {name: declare(name, design) for name, design in DESIGNS.items()}
