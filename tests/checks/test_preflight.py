"""The machine's checks, against an nvidia-smi that says what each test needs."""

import os
from pathlib import Path

import pytest

from rl_trainer import machine

H100 = "GPU-{0}, {0}, NVIDIA H100 80GB HBM3, {driver}, 81559, {used}"


@pytest.fixture
def refused(cli, repository, monkeypatch):
    """The errors of a launch on a roomy machine with the given GPUs. It never gets as far as a download."""
    monkeypatch.setenv("RECIPE_CACHE", str(repository / "cache"))
    monkeypatch.setenv("PATH", f"{repository}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(machine, "available_memory_gib", lambda: 500)
    monkeypatch.setattr(machine, "free_gib", lambda path: 500)

    def launch(*gpus, visible="0,1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        (repository / "nvidia-smi").write_text("#!/bin/sh\n" + "".join(f"echo '{gpu}'\n" for gpu in gpus))
        (repository / "nvidia-smi").chmod(0o755)
        result = cli("verl-gsm8k-ppo", "--target", "h100x1", "--json")
        assert result.status == 2
        assert not (repository / "cache").exists()
        errors = [each for each in result.json["problems"] if each["severity"] == "error"]
        own = ("compiler", "Python.h", "libraries")  # These are of the machine that runs the test.
        return {each["key"]: f"{each['message']} {each['fix']}" for each in errors if each["key"] not in own}

    return launch


def test_no_gpu(refused):
    assert "leave 0 GPU(s)" in refused()["hardware"]


def test_an_old_driver_and_a_busy_gpu_come_together(refused):
    errors = refused(
        H100.format(0, driver="535.104.05", used=60000), H100.format(1, driver="535.104.05", used=4)
    )
    assert "535.104.05" in errors["driver"]
    assert "CUDA_VISIBLE_DEVICES=1" in errors["gpus"]


def test_a_busy_gpu_that_is_hidden_does_not_matter(refused):
    gpus = H100.format(0, driver="580.65", used=60000), H100.format(1, driver="580.65", used=4)
    assert not {"gpus", "driver", "hardware"} & set(refused(*gpus, visible="1"))


def test_a_smaller_gpu_than_the_targets(refused):
    assert "this NVIDIA L4 has 22.5" in refused("GPU-0, 0, NVIDIA L4, 580.65, 23034, 0")["hardware"]


def test_too_little_disk_memory_and_shared_memory(refused, monkeypatch):
    monkeypatch.setattr(machine, "available_memory_gib", lambda: 3)
    monkeypatch.setattr(machine, "free_gib", lambda path: 0.06 if path == Path("/dev/shm") else 4)
    errors = refused(H100.format(0, driver="580.65", used=0))
    assert set(errors) == {"disk", "host-memory", "/dev/shm"}
    assert "GiB for the environment" in errors["disk"]
    assert "--shm-size" in errors["/dev/shm"]


def test_tpu_chips_are_read_from_the_pci_bus(tmp_path):
    for slot, ids in enumerate([("0x1ae0", "0x0063"), ("0x1ae0", "0x0042"), ("0x8086", "0x0063")]):
        (tmp_path / str(slot)).mkdir()
        for name, value in zip(("vendor", "device"), ids, strict=True):
            (tmp_path / str(slot) / name).write_text(f"{value}\n")
    assert machine.tpu_chips(tmp_path) == ["v5e"]


def test_a_job_sees_only_the_tpu_chips_that_ray_gave_it(tmp_path, monkeypatch):
    for slot in range(4):
        (tmp_path / str(slot)).mkdir()
        (tmp_path / f"{slot}/vendor").write_text("0x1ae0\n")
        (tmp_path / f"{slot}/device").write_text("0x0063\n")
    monkeypatch.setenv("TPU_VISIBLE_CHIPS", "2")
    assert machine.tpu_chips(tmp_path) == ["v5e"]
