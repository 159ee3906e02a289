import pytest
import torch

from attn_conformance.runner import gpus


@pytest.mark.parametrize(
    ("worker", "visible", "chosen"), [("gw0", "", "0"), ("gw3", "", "1"), ("gw1", "5,7", "7"), ("", "5,7", "5,7")]
)
def test_xdist_workers_take_the_gpus_in_turn(monkeypatch, worker, visible, chosen):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("PYTEST_XDIST_WORKER", worker)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert gpus.worker_environment()["CUDA_VISIBLE_DEVICES"] == chosen
