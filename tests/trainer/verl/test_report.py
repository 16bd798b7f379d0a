import pytest

from rl_trainer import metrics
from rl_trainer.verl.report import Logger, validation_means

CONFIG = {
    "trainer": {"v1": {"trainer_mode": "sync", "sync": {}}},
    "data": {"train_batch_size": 4},
    "actor_rollout_ref": {"actor": {"optim": {"total_training_steps": 9}}, "rollout": {"n": 2}},
}
STEP = {
    "critic/score/mean": 0.5,
    "critic/score/min": 0.0,
    "critic/score/max": 1.0,
    "critic/rewards/mean": 0.4,
    "response_length/mean": 10.0,
    "timing_s/gen": 2.0,
    "timing_s/step": 8.0,
}
VALIDATION = {"val-core/openai/gsm8k/reward/mean@1": 0.25}


def test_reward_is_the_score_before_the_penalty_and_speed_counts_only_responses(tmp_path):
    Logger(CONFIG, tmp_path).log(STEP, 1)
    (line,) = metrics.read(tmp_path / metrics.METRICS)
    assert (line["reward"], line["rollout_tokens_per_s"], line["total_steps"]) == (0.5, 40, 9)
    assert line["loss"] is None  # As in the critic's warm-up.
    assert line["native"] == STEP


@pytest.mark.parametrize("validates_first", [True, False])
def test_a_resumed_run_has_each_step_once(tmp_path, validates_first):
    first, resumed = Logger(CONFIG, tmp_path), Logger(CONFIG, tmp_path)
    for step in (1, 2, 3):
        first.log(STEP | VALIDATION, step)
    if validates_first:
        resumed.log(VALIDATION, 1)
    resumed.log(STEP | VALIDATION, 2)
    for name in (metrics.METRICS, metrics.VALIDATION):
        assert [line["step"] for line in metrics.read(tmp_path / name)] == [1, 2]


def test_validation_has_the_scorers_figures_and_no_repeats():
    def means(*names):
        return validation_means({f"val-aux/a/b/{name}/mean@2": 0.5 for name in names} | STEP)

    assert means("reward", "score", "strict", "acc") == {"reward": 0.5, "strict": 0.5, "acc": 0.5}
    assert means("reward", "acc", "acc_success_only") == {"reward": 0.5}
    assert means() == {}
