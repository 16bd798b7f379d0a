"""How a lock is divided among an image's layers. tests/e2e/test_docker_images.py builds them."""

import re
import runpy
from pathlib import Path

import pytest

from rl_recipes import images
from rl_recipes.images import dockerfile, layers, requirements
from support import ROOT, own_images

A, B = (f"--hash=sha256:{digit * 64}" for digit in "ab")
LOCK = f"big==1 {A} {B}\nbig-data==2 {A}\nmiddle==1 {A}\nsmall==1 {A}\n"
LAYERS = {"lowest": ["big-data"], "absent": ["gone"], "upper": ["big*", "middle"]}


def locked(repository, name, lock, **description):
    (own_images.write(repository, name, **description) / "requirements.txt").write_text(lock)
    return images.load(name)


def names_in(loaded):
    parts = layers.locks(loaded).items()
    return [(Path(path).stem, re.findall(r"^[\w-]+", text, re.MULTILINE)) for path, text in parts]


def test_a_package_goes_to_the_first_layer_that_names_it_with_all_its_hashes(repository):
    mine = locked(repository, "mine", LOCK, layers=LAYERS)
    assert names_in(mine) == [("lowest", ["big-data"]), ("upper", ["big", "middle"])]
    first = requirements.parse(layers.locks(mine)["layers/upper.txt"], Path("upper.txt"))[0]
    assert (first.text, first.hashes) == ("big==1", (A, B))


def test_a_layer_changes_with_its_own_pins_and_with_nothing_else(repository):
    before = layers.locks(locked(repository, "first", LOCK, layers=LAYERS))
    relaid = f"added==1 {A}\nmiddle==1 {A}\n  # via added\nbig==1 {B} \\\n  {A}\nbig-data==2 {A}\n"
    assert layers.locks(locked(repository, "second", relaid, layers=LAYERS)) == before
    after = layers.locks(locked(repository, "third", LOCK.replace("middle==1", "middle==2"), layers=LAYERS))
    assert [path for path in before if before[path] != after[path]] == ["layers/upper.txt"]


def test_what_is_built_from_source_is_installed_after_the_system_packages(repository):
    lock = f"fork @ git+https://example.com/fork@{'0' * 40}\nold-style==1 {A}\n"
    lock += f"wheel @ https://example.com/wheel-1-py3-none-any.whl {A}\n"
    system = {"snapshot": "20261201T000000Z", "packages": ["git"]}
    mine = locked(
        repository, "mine", lock, layers={"all": ["*"]}, source_packages=["Old_Style"], system=system
    )
    assert names_in(mine) == [("all", ["wheel"])]
    text = dockerfile.render(mine)
    assert text.index("-r layers/all.txt") < text.index("apt-get") < text.index("--no-binary fork")


def test_moving_a_package_to_another_layer_changes_the_tag(repository, cli):
    def built_from(patterns):
        mine = locked(repository, "mine", LOCK, layers={"only": patterns})
        assert cli("image", "render", "mine").status == 0
        return dockerfile.render(mine), dockerfile.fingerprint(mine)

    first, second = built_from(["big"]), built_from(["big", "middle"])
    assert first[0] == second[0]
    assert first[1] != second[1]


@pytest.mark.parametrize(
    ("lower", "upper"),
    [
        ("verl-cpu", "verl-cuda"),
        *((f"verl-{kind}", f"verl-{more}-{kind}") for kind in ("cpu", "cuda") for more in ("adk", "harbor")),
    ],
)
def test_a_shipped_image_begins_with_all_the_named_layers_of_a_smaller_one(lower, upper):
    shared, own = (list(layers.locks(images.load(name)).items()) for name in (lower, upper))
    assert shared
    assert own[: len(shared)] == shared


def test_the_installer_compiles_only_what_is_new_or_replaced(tmp_path):
    compile_new = runpy.run_path(str(ROOT / "images/templates" / dockerfile.INSTALLER))["compile_new"]

    def written():
        return {path.name.partition(".")[0]: path.stat().st_ino for path in tmp_path.rglob("*.pyc")}

    for name in ("kept", "replaced"):
        (tmp_path / f"{name}.py").write_text("A = 1")
    compile_new(tmp_path)
    before = written()
    for path in tmp_path.rglob("*.pyc"):
        path.with_suffix(".held").hardlink_to(path)  # So that no new file can get its inode.
    for name, text in {"replaced": "A = 2", "added": "A = 3", "broken": "print 'old'"}.items():
        (tmp_path / f"{name}.py").write_text(text)
    compile_new(tmp_path)
    assert {name for name, inode in written().items() if before.get(name) != inode} == {"replaced", "added"}
