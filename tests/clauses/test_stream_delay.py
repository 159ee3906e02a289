"""The delay that `stream` makes is not the kernel's time. The device is simulated, in the kernel's own process."""

from pathlib import Path

import pytest

CASE = "q=3,kv=8,h=2,d=16,dtype=fp32"
DEVICE = """
import contextlib
from attn_conformance.backends.caller import Caller

device = {"busy until": 0.0, "delays": [DELAY]}

class Event:
    at = 0.0
    def record(self, stream):
        self.at = device["busy until"]
    def query(self):
        return time.monotonic() >= self.at

def sleep(cycles):
    if device["delays"]:
        device["busy until"] = time.monotonic() + device["delays"].pop()

torch.cuda.Event = Event
torch.cuda.Stream = object
torch.cuda.default_stream = object
torch.cuda.stream = lambda stream: contextlib.nullcontext()
torch.cuda._sleep = sleep
torch.cuda.synchronize = lambda: time.sleep(max(0.0, device["busy until"] - time.monotonic()))
Caller.require_gpu = lambda self: None
"""
RIGHT = "return right(q, k, v, scale=scale, causal=causal)"


@pytest.mark.parametrize(
    ("body", "delay", "outcome"),
    [(RIGHT, 2.0, "pass"), (f"if device['busy until']: time.sleep(100)\n{RIGHT}", 0.1, "timeout")],
    ids=["a long delay", "a hang after the delay"],
)
def test_only_the_time_after_the_delay_counts(write_kernel, judge_cases, body, delay, outcome):
    kernel = Path(write_kernel(body))
    kernel.write_text(kernel.read_text() + DEVICE.replace("DELAY", str(delay)))
    finished = judge_cases(str(kernel), [CASE], "--timeout=1.2")
    assert finished.outcomes("stream") == {CASE: outcome}
