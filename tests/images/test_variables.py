"""What a run outside a container gets of its image: the variables, and the CUDA toolkit."""

import os
from pathlib import Path

import pytest

from rl_recipes.images import cuda_home, variables

ENVIRONMENT = Path("/cache/envs/1")


@pytest.mark.parametrize(
    ("name", "declared", "own", "expected"),
    [
        ("SWITCH", "0", None, "0"),
        ("SWITCH", "0", "1", "1"),
        ("SWITCH", "0", "", ""),
        ("CUDA_HOME", "/opt/venv/cuda", "/usr/local/cuda-11", "/cache/envs/1/cuda"),
        ("CUDA_PATH", "/opt/venv/cuda", "/usr/local/cuda-11", "/cache/envs/1/cuda"),
        ("HF_HOME", "/only/in/the/container", None, None),
        ("HF_HOME", "/opt/venv-other", None, None),
        ("HF_HOME", "/usr", None, "/usr"),
        ("HF_HOME", "/usr", "/mine", "/mine"),
        ("LD_LIBRARY_PATH", "/only/in/the/container", None, None),
        ("LD_LIBRARY_PATH", "/only/in/the/container", "/mine", "/mine"),
        ("LD_LIBRARY_PATH", "/usr:/absent:/opt/venv/lib", "/mine", "/cache/envs/1/lib:/mine:/usr"),
    ],
)
def test_an_images_variable_meets_the_callers(monkeypatch, name, declared, own, expected):
    monkeypatch.delenv(name, raising=False)
    if own is not None:
        monkeypatch.setenv(name, own)
    found = variables.on_this_machine({name: declared}, ENVIRONMENT)
    assert found.pop(name, None) == expected
    assert found == {key: value for key, value in os.environ.items() if key != name}


def test_the_toolkit_has_the_names_that_a_linker_asks_for_wherever_it_is_mounted(tmp_path):
    wheels = tmp_path / "built/lib/python3.12/site-packages/nvidia/cu13"
    for name in ["bin/nvcc", "include/cuda.h", "nvvm/bin/cicc", "lib/libcudart.so.13", "lib/libcudadevrt.a"]:
        (wheels / name).parent.mkdir(parents=True, exist_ok=True)
        (wheels / name).write_text(name)
    cuda_home.create(tmp_path / "built")
    home = (tmp_path / "built").rename(tmp_path / "mounted") / cuda_home.FOLDER
    assert (home / "bin/nvcc").read_text() == "bin/nvcc"
    assert (home / "lib64/libcudart.so").read_text() == "lib/libcudart.so.13"
    assert (home / "lib64/libcudadevrt.a").read_text() == "lib/libcudadevrt.a"


def test_an_environment_without_nvcc_gets_no_toolkit(tmp_path):
    (tmp_path / "lib/python3.12/site-packages/nvidia/cu13/lib").mkdir(parents=True)
    cuda_home.create(tmp_path)
    assert not (tmp_path / cuda_home.FOLDER).exists()
