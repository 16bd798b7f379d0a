"""Makes a node's own disk look like a run's folder: the inputs, the model, and the newest checkpoint."""

import importlib.metadata
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rl_trainer import metrics, remote, supervise
from rl_trainer.checkpoints import CheckpointFolder
from rl_trainer.doctor import quick
from rl_trainer.durable import Store, step_of
from rl_trainer.remote.context import NodeError

MODEL = "inputs/model"


def stage(store: Store, plan: dict[str, Any], folder: Path, *, with_log: bool) -> int:
    """Fill `folder` from the run's output, and return the step that the trainer will resume from."""
    inputs = store.read(remote.INPUTS)
    for name in inputs["files"]:
        store.fetch(name, folder / name)
    _require_ready_node(plan, folder)
    _provide_model(store, inputs["model"], folder / MODEL)
    for name in (*metrics.SERIES, supervise.LOG) if with_log else metrics.SERIES:
        with suppress(FileNotFoundError):
            store.fetch(name, folder / name)
    # All of it, since a rank need not land on the node that it had before.
    store.download(folder)
    checkpoint_folder = CheckpointFolder.of(plan["framework"], folder)
    checkpoint_folder.rewind()
    return step_of(latest) if (latest := checkpoint_folder.latest()) else 0


def _require_ready_node(plan: dict[str, Any], folder: Path) -> None:
    if missing := [name for name in plan["secrets"] if not os.environ.get(name)]:
        fix = "Set it in the environment that the cluster's nodes start with, or pass --plain-secrets."
        raise NodeError(f"The secret {missing[0]} is not set.", fix)
    has_locked_python = "reference" in plan["image"] or "environment" in plan["image"]
    if not has_locked_python and (differences := list(_differences(folder / "inputs/requirements.txt"))):
        message = f"Its Python is not that of {plan['image']['name']}: {'; '.join(differences[:3])}."
        raise NodeError(message, "Run the cluster on that image, or set `environments` in the site file.")
    if needs := plan["resources"].get("needs"):
        _require_machine(quick.Needs(**needs), folder)


def _require_machine(needs: quick.Needs, folder: Path) -> None:
    # After a preemption, the attempt before may still be giving its memory back.
    deadline = time.monotonic() + 2 * supervise.GRACE_S
    while failed := [check for check in quick.check_machine(needs, folder, sys.executable) if check.fix]:
        if time.monotonic() > deadline or any(check.name not in quick.TRANSIENT for check in failed):
            fix = f"{failed[0].fix} To go on all the same, pass --force."
            raise NodeError(f"{failed[0].name}: {failed[0].figure}", fix)
        time.sleep(1)


def _differences(lock: Path) -> Iterator[str]:
    for name, version in re.findall(r"^([\w.-]+)==(\S+)\s*\\?$", lock.read_text("utf-8-sig"), re.MULTILINE):
        try:
            if (found := importlib.metadata.version(name)).partition("+")[0] != version.partition("+")[0]:
                yield f"{name} is {found}, not {version}"
        except importlib.metadata.PackageNotFoundError:
            yield f"{name} is missing"


def _provide_model(store: Store, model: dict[str, Any], target: Path) -> None:
    if "files" in model:
        for name in model["files"]:
            store.fetch(f"{model['stored']}/{name}", target / name)
    elif "path" in model:
        if not Path(model["path"]).is_dir():
            fix = "Mount it, or correct `mounts` in the site file."
            raise NodeError(f"There is no {model['path']}.", fix)
        target.symlink_to(model["path"])
    else:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        target.symlink_to(_cached(model) or _downloaded(model))


def _cached(model: dict[str, Any]) -> Path | None:
    """Return the model's folder in the hub's cache if it is whole there, so that no hub is needed."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(model["id"], "config.json", revision=model["revision"])
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    index = folder / "model.safetensors.index.json"
    shards = ["model.safetensors"]
    if index.exists():
        shards = json.loads(index.read_bytes())["weight_map"].values()
    needed = {*shards, "tokenizer.json", "tokenizer_config.json"}
    return folder if all((folder / name).exists() for name in needed) else None


def _downloaded(model: dict[str, Any]) -> Path:
    from huggingface_hub import snapshot_download

    patterns = {"allow_patterns": model["patterns"], "ignore_patterns": "*/*"}
    try:
        return Path(snapshot_download(model["id"], revision=model["revision"], **patterns))
    except Exception as error:
        fix = "Let the nodes reach the hub, with HF_TOKEN among the secrets, or pass a folder as --model."
        raise NodeError(f"{model['id']} could not be downloaded: {error}", fix) from None
