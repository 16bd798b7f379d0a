"""Settings under which a recipe's run leaves nothing to resume from. A bare command line may want that."""

from collections.abc import Iterator

from rl_recipes.base.problems import Problem
from rl_recipes.frameworks.verl.config import ACTOR, ONLY_THE_LAST_STEP, Config
from rl_recipes.frameworks.verl.layout import Layout
from rl_recipes.frameworks.verl.rules.wording import suggest

_STATE = ["model", "optimizer", "extra"]


def roles(layout: Layout) -> list[str]:
    if layout.job.recipe is None or layout.config["trainer.val_only"]:
        return []
    return ["actor", "critic"] if layout.has_critic else ["actor"]


def checkpoint_is_saved(layout: Layout, config: Config, saved_role: str) -> Iterator[Problem]:
    if config[key := "trainer.save_freq"] == ONLY_THE_LAST_STEP:
        message = (
            "Only the last step is saved, so a run that stops before it starts again from the beginning."
        )
        yield layout.job.settings.problem(key, message, suggest({key: 50}), "warning")
    contents = config[key := f"{ACTOR}.checkpoint.save_contents"]
    if not {"model", "hf_model"} & set(contents):
        message = "The actor's checkpoints would hold no weights, so the trained model would be lost."
        yield config.problem(key, message, suggest({key: _STATE}))


def checkpoint_can_be_resumed(config: Config, saved_role: str) -> Iterator[Problem]:
    key = f"{ACTOR if saved_role == 'actor' else saved_role}.checkpoint.save_contents"
    if missing := [part for part in _STATE if part not in config[key]]:
        message = f"The {saved_role}'s checkpoints lack {' and '.join(missing)}, which a resumed run needs."
        yield config.problem(key, message, suggest({key: [*config[key], *missing]}), "warning")


def older_checkpoint_outlasts_a_save(config: Config, saved_role: str) -> Iterator[Problem]:
    if config[key := f"trainer.max_{saved_role}_ckpt_to_keep"] == 1:
        message = "verl deletes the old checkpoint before the new one is complete, so a stop can lose both."
        yield config.problem(key, message, suggest({key: 2}), "warning")


def retry_keeps_progress(config: Config, saved_role: str) -> Iterator[Problem]:
    if config[key := "trainer.resume_mode"] == "resume_path":
        message = (
            "Every retry and resume starts from resume_from_path again, and overwrites later checkpoints."
        )
        fix = f"{suggest({key: 'auto'})} To build on another run, export it and pass that as --model."
        yield config.problem(key, message, fix, "warning")
