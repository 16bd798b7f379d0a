"""Which of verl's checkpoints a run can go on from.

verl saves a step's checkpoint, then validates, and only then logs the step. So a step in metrics.jsonl
vouches for its checkpoint, and a run that goes on from such a checkpoint has every step's line.
"""

import shutil
from pathlib import Path

from rl_trainer import metrics
from rl_trainer.durable import step_of

_TRACKER = "checkpoints/latest_checkpointed_iteration.txt"


def latest_checkpoint(folder: Path) -> Path | None:
    saved = _saved(folder)
    logged = (metrics.last(folder / metrics.METRICS) or {}).get("step", 0)
    vouched = [step for step in saved if step <= logged]
    if not vouched:
        return None
    if (saved[max(vouched)] / "actor").is_dir():
        return saved[max(vouched)]
    # With max_actor_ckpt_to_keep=1 verl has already emptied it. A missing line is better than a lost run.
    newest = saved[max(saved)]
    return newest if (newest / "actor").is_dir() and (newest / "data.pt").is_file() else None


def rewind(folder: Path) -> None:
    """verl goes on from the step in its tracker file, which it does not write atomically."""
    latest = latest_checkpoint(folder)
    kept = step_of(latest) if latest else 0
    for step, path in _saved(folder).items():
        if step > kept:
            shutil.rmtree(path)
    if latest:
        metrics.write_atomically(folder / _TRACKER, str(kept))
    else:
        (folder / _TRACKER).unlink(missing_ok=True)


def _saved(folder: Path) -> dict[int, Path]:
    paths = (folder / "checkpoints").glob("global_step_*")
    return {step_of(path): path for path in paths if path.name.rpartition("_")[2].isdecimal()}
