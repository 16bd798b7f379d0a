"""Fixtures for calling the command line in this process."""

import json
import os
import signal
from dataclasses import dataclass

import pytest


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def text(self):
        return self.out + self.err


@pytest.fixture
def cli(capfd, monkeypatch):
    """`cli("check", …)`, with the hub out of reach and the machine's GPUs hidden."""
    from huggingface_hub import constants

    from rl_recipes.cli import main

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "")

    def call(*arguments):
        capfd.readouterr()
        handler = signal.getsignal(signal.SIGTERM)
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        signal.signal(signal.SIGTERM, handler)
        return Result(ended.value.code, *capfd.readouterr())

    return call


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """An empty working folder, as a user's own repository starts."""
    monkeypatch.chdir(tmp_path)
    return tmp_path
