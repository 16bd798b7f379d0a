"""The mechanism of the patches, on a small library that each test writes."""

import asyncio
import importlib
import inspect
import sys
from types import SimpleNamespace

import pytest

from rl_trainer import patching
from rl_trainer.patching import Patch, PatchError


@pytest.fixture
def library(tmp_path, monkeypatch):
    """The name of a package that has `engine/loss.py`. It is new for each test, as a hook lasts for ever."""
    name = f"library_{tmp_path.name}"
    (tmp_path / name / "engine").mkdir(parents=True)
    (tmp_path / name / "__init__.py").touch()
    (tmp_path / name / "engine/__init__.py").touch()
    (tmp_path / name / "engine/loss.py").write_text("def scale():\n    return 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    return name


def double_scale(loss):
    patching.around(loss, "scale")(lambda original: 2 * original())


def fix_scale(loss):
    patching.replace(loss, "scale", lambda: 2)


@pytest.mark.parametrize("change", [double_scale, fix_scale])
def test_a_patch_applies_when_its_module_is_imported_and_imports_nothing(library, change):
    patching.install([Patch(change, f"{library}.engine.loss", "results")])
    assert library not in sys.modules
    assert importlib.import_module(f"{library}.engine.loss").scale() == 2


@pytest.mark.parametrize("moved", ["engine", "engine/loss.py"])
def test_a_renamed_module_fails_at_once(library, tmp_path, moved):
    (path := tmp_path / library / moved).rename(path.with_stem("renamed"))
    with pytest.raises(PatchError, match=rf"double_scale .* {library}\.engine\.loss\..* docs/upgrading.md"):
        patching.install([Patch(double_scale, f"{library}.engine.loss", "results")])


@pytest.mark.parametrize("change", [double_scale, fix_scale])
def test_a_renamed_attribute_fails_the_import(library, tmp_path, change):
    (tmp_path / library / "engine/loss.py").write_text("def factor():\n    return 1\n")
    patching.install([Patch(change, f"{library}.engine.loss", "results")])
    with pytest.raises(PatchError, match=f"{change.__name__} .* 'scale'.* docs/upgrading.md"):
        importlib.import_module(f"{library}.engine.loss")


def test_a_package_that_is_not_installed_keeps_no_other_from_being_patched(library):
    modules = [f"no_{library}.engine.loss", f"{library}.engine.loss"]
    patching.install(Patch(double_scale, module, "results") for module in modules)
    assert importlib.import_module(modules[1]).scale() == 2


def test_an_async_function_stays_async():
    async def scale():
        return 1

    loss = SimpleNamespace(scale=scale)

    @patching.around(loss, "scale")
    async def doubled(original):
        return 2 * await original()

    assert inspect.iscoroutinefunction(loss.scale)
    assert asyncio.run(loss.scale()) == 2
