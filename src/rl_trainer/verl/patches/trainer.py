"""Patches to how verl's trainer gathers a batch, and to what it records."""

import functools
from typing import Any

from rl_trainer import masking
from rl_trainer.patching import around
from rl_trainer.verl import report

POLL_SECONDS = 0.2


def order_batches_by_prompt(replay: Any) -> None:
    """Sort a batch by prompt. verl's is in order of arrival, so one seed gives different mini-batches."""

    @around(replay.ReplayBuffer, "_materialize_batch")
    def materialize(original: Any, self: Any, partition: str, uids: list[str], rows: dict[str, Any]) -> Any:
        submitted = {uid: place for place, uid in enumerate(self.prompt_global_steps[partition])}

        def place(key: str) -> tuple[int, ...]:
            uid, *session_and_output = key.split("_")
            return submitted[uid], *map(int, session_and_output)

        keys = sorted((key for key in rows if key.split("_")[0] in submitted), key=place)
        return original(self, partition, uids, {key: rows[key] for key in keys})


def shorten_poll_interval(replay: Any) -> None:
    """Look for finished rollouts more often than every 2 s.

    verl rounds each rollout's time up to that, which falsifies `timing_s/gen` and the rollout's speed.
    """

    @around(replay.ReplayBuffer, "__init__")
    def initialize(original: Any, *args: Any, **options: Any) -> None:
        original(*args, **{"poll_interval": POLL_SECONDS, **options})


def record_metrics(tracking: Any) -> None:
    """Add the logger of `metrics.jsonl`, and mask the secrets in the settings that each logger is sent.

    verl's list of loggers is closed, and its `file` logger truncates on resume.
    """

    @around(tracking.Tracking, "__init__")
    def initialize(original: Any, self: Any, *args: Any, config: Any = None, **options: Any) -> None:
        original(self, *args, config=masking.masked(config), **options)
        if config and "actor_rollout_ref" in config:
            self.logger["rl_trainer"] = report.Logger(config)


def record_samples(base: Any) -> None:
    """Hand each step's responses to our logger, which keeps a few. verl can dump only all or none."""

    @around(base.PPOTrainer, "_compute_metrics")
    def compute(original: Any, self: Any, batch: Any, *args: Any, **options: Any) -> None:
        original(self, batch, *args, **options)
        keys = [key for key, tag in zip(batch.keys, batch.tags, strict=True) if not tag.get("is_padding")]
        fields = ["prompts", "responses", "rm_scores"]
        data = base.tq.kv_batch_get(keys=keys, partition_id=batch.partition_id, select_fields=fields)
        prompts, responses, scores = (data[field].unbind() for field in fields)
        decode = functools.partial(self.tokenizer.decode, skip_special_tokens=True)
        self.logger.logger["rl_trainer"].responses_of_step = (
            [each.sum().item() for each in scores],
            lambda index: (decode(prompts[index]), decode(responses[index])),
        )
