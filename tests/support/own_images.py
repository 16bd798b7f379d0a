"""Small images in a user's repository, and a package index on disk to lock them against."""

import json
import zipfile

from rl_recipes import images

BASE = images.load("verl-cpu@v1").base


def write(repository, name, requirements=None, *, version="v1", **description):
    """A Tunix image for the CPU, unless it extends another."""
    folder = repository / "images" / name / version
    folder.mkdir(parents=True, exist_ok=True)
    defaults = {"framework": "tunix", "accelerator": "cpu", "python": "3.12", "base": BASE}
    inherited = {} if "extends" in description else defaults | {"schema_from": "tunix-cpu@v1"}
    tree = {"format_version": 1} | inherited | description
    (folder / "image.yaml").write_text(json.dumps({k: v for k, v in tree.items() if v is not None}, indent=2))
    if requirements is not None:
        (folder / "requirements.in").write_text(requirements)
    return folder


class Index:
    """The only place where uv finds packages."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder
        folder.mkdir()
        (folder / "uv.toml").write_text(f"no-index = true\noffline = true\nfind-links = ['{folder}']\n")
        monkeypatch.setenv("UV_CONFIG_FILE", str(folder / "uv.toml"))
        monkeypatch.setenv("UV_NO_CACHE", "1")

    def publish(self, name, version, *needs):
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", "Provides-Extra: more"]
        info, path = f"{name}-{version}.dist-info", self.folder / f"{name}-{version}-py3-none-any.whl"
        with zipfile.ZipFile(path, "w") as wheel:
            wheel.writestr(f"{name}.py", f"VERSION = {version!r}\n")
            wheel.writestr(f"{info}/METADATA", "\n".join([*lines, *(f"Requires-Dist: {n}" for n in needs)]))
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{info}/RECORD", "")
        return path
