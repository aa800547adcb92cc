import os

import pytest
import torch
from distributed import launching


@pytest.fixture
def launched(monkeypatch):
    """Replaces the environment with one that has just these launcher variables."""

    def set_variables(assignments):
        clean = launching.environment()
        del clean["MASTER_PORT"]
        clean = {name: v for name, v in clean.items() if not name.endswith("VISIBLE_DEVICES")}
        monkeypatch.setattr(os, "environ", clean | dict(a.split("=") for a in assignments.split()))

    return set_variables


@pytest.fixture
def gpus(monkeypatch):
    def set_counts(cuda=0, xpu=0):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: cuda)
        monkeypatch.setattr(torch.xpu, "device_count", lambda: xpu)

    set_counts()
    return set_counts
