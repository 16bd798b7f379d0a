import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from tunix.rl import common, rl_cluster

from rl_trainer import metrics
from rl_trainer.rewards import RewardError
from rl_trainer.tunix import ConfigurationError, data, models, schema
from rl_trainer.tunix.learner import build_learner, learning_rate
from rl_trainer.tunix.tokenizer import PAD_ID, Tokenizer, load_tokenizer
from rl_trainer.tunix.train import train

LORA = {"model_config.lora_config": {"rank": 4, "alpha": 4}}
RATE = "rl_training_config.actor_optimizer_config.learning_rate"


def digits(solution_str, weight=1.0, **_):
    return {"score": weight * sum(map(str.isdigit, solution_str)) / 12, "letters": len(solution_str)}


def series(folder, name=metrics.METRICS):
    return list(metrics.read(folder / name))


@pytest.fixture
def updates(monkeypatch):
    """Every micro-batch that reaches the trainer."""
    seen, update = [], rl_cluster.RLEngine.update_actor

    def spy(engine, batches, *args):
        seen.extend(batches)
        update(engine, batches, *args)

    monkeypatch.setattr(rl_cluster.RLEngine, "update_actor", spy)
    return seen


def test_samples_differ_between_steps_and_end_tokens_are_in_the_loss(run_folder, configure, updates):
    """One prompt and a constant reward, so only the random key can make two micro-batches differ."""
    ends = [2, 20, 21, 22]
    hparams = configure(
        LORA
        | {
            "grpo_config.beta": 0,
            "rl_training_config.train_micro_batch_size": 2,
            "rollout_config.eos_tokens": ends,
        }
    )
    train(hparams, lambda **_: 1.0, run_folder(questions=["a"] * 4))

    assert len({np.asarray(batch.completion_ids).tobytes() for batch in updates}) == len(updates) == 4
    tokens = np.concatenate([batch.completion_ids for batch in updates])
    in_loss = np.concatenate([batch.completion_mask for batch in updates])
    is_end = np.isin(tokens, ends)
    assert (tokens == 2).any(), "no response ended with the token that is also the tokenizer's pad"
    np.testing.assert_array_equal(in_loss, np.cumsum(is_end, axis=1) - is_end == 0)
    assert all(batch.prompt_mask.sum(axis=1).tolist() == [2] * 8 for batch in updates)  # "a" and its </s>.


def test_actor_sampler_and_reference_keep_one_backbone(run_folder, configure, monkeypatch):
    update, buffers = rl_cluster.RLEngine.update_actor, []

    def spy(engine, *args):
        update(engine, *args)
        users = [
            engine.actor_trainer.model,
            engine.rollout.model(),
            engine.inference_worker.get_model("reference"),
        ]
        shards = [model.embedder.input_embedding.get_value().addressable_data(0) for model in users]
        buffers.extend(shard.unsafe_buffer_pointer() for shard in shards)

    monkeypatch.setattr(rl_cluster.RLEngine, "update_actor", spy)
    train(configure(LORA | {"mesh.fsdp": 4, "mesh.tp": 1}), digits, run_folder())
    assert buffers == buffers[:1] * 6


def test_memory_settings_leave_the_update_as_it_is(run_folder, configure):
    folder = run_folder()
    frugal = {
        "model_config.remat_config": "DECODER",
        "rl_training_config.train_micro_batch_size": 1,
        "rl_training_config.compute_logps_micro_batch_size": 2,
        "rl_training_config.compute_logps_chunk_size": 5,
    }
    runs = []
    for changes in ({}, frugal):
        train(
            configure(LORA | changes | {RATE: 0.01, "rl_training_config.rollout_micro_batch_size": 4}),
            digits,
            folder,
        )
        runs.append([[line[name] for name in ("reward", "grad_norm", "kl")] for line in series(folder)])
        shutil.rmtree(folder / "checkpoints")
    assert runs[0][1][2] != 0
    np.testing.assert_allclose(*runs, rtol=1e-3, atol=1e-6)


def test_a_failed_full_fine_tune_resumes_to_the_same_result(run_folder, configure):
    """With two updates a batch, a schedule and an epoch's end, each of which could lose its place."""
    folder = run_folder()
    hparams = configure(
        {
            RATE: 0.01,
            "reward_kwargs": {"weight": 100},
            "grpo_config.num_iterations": 2,
            "rl_training_config.max_steps": 4,
            "rl_training_config.eval_every_n_steps": 3,
            "rl_training_config.compute_logps_chunk_size": 6,
            "rl_training_config.actor_optimizer_config.schedule_type": "warmup_cosine_decay_schedule",
            "rl_training_config.checkpointing_options.save_interval_steps": 2,
            "rl_training_config.checkpointing_options.max_to_keep": 1,
        }
    )

    def outcome():
        names = ("step", "reward", "loss", "grad_norm", "kl", "learning_rate")
        return [[line[name] for name in names] for line in series(folder)], series(folder, metrics.VALIDATION)

    def breaks_in_the_last_step(**kwargs):
        return float("nan") if len(series(folder, metrics.VALIDATION)) == 2 else digits(**kwargs)

    with pytest.raises(RewardError, match="returned nan"):
        train(hparams, breaks_in_the_last_step, folder)
    assert [line["step"] for line in series(folder)] == [1, 2, 3]
    train(hparams, digits, folder)
    resumed = outcome()
    assert [path.name for path in (folder / "checkpoints" / "actor").iterdir()] == ["4"]

    train(hparams, breaks_in_the_last_step, folder)  # Finished, so there is nothing to do.
    assert outcome() == resumed

    shutil.rmtree(folder / "checkpoints")
    train(hparams, digits, folder)
    assert outcome() == resumed
    assert series(folder)[0]["reward"] > 1
    assert series(folder)[0]["native"]["actor/train/pg_clipfrac"] > 0
    assert [line["step"] for line in resumed[1]] == [0, 3, 4]
    assert list(resumed[1][0]) == ["step", "reward", "letters"]


def test_gemma_trains_in_bfloat16_and_logs_to_tensorboard(run_folder, configure):
    folder = run_folder("gemma3")
    hparams = configure(
        LORA
        | {
            RATE: 0.01,
            "model_config.dtype": "bfloat16",
            "model_config.remat_config": "DECODER",
            "grpo_config.kl_loss_mode": "low_var_kl",
            "rl_training_config.compute_logps_chunk_size": 4,
            "rl_training_config.metrics_logging_options.log_dir": str(folder / "tensorboard"),
        }
    )
    train(hparams, digits, folder)
    first, second = series(folder)
    assert first["grad_norm"] > 0
    assert second["kl"] > first["kl"]
    assert any(
        b"rewards/train/mean" in file.read_bytes() for file in (folder / "tensorboard").glob("events.*")
    )


def test_the_train_step_lowers_without_weights(oracle, configure, mesh):
    hparams = configure(LORA | {"rl_training_config.train_micro_batch_size": 2})
    trainers = []

    def build():
        reference = models.random_model(oracle / "gemma3", hparams)
        actor = models.build_actor(reference, hparams, mesh)
        learner = build_learner(actor, reference, Tokenizer(None, (2,)), lambda **_: [], hparams, mesh)
        trainers.append(trainer := learner.rl_engine.actor_trainer)
        return trainer.model, trainer.optimizer, trainer.grad_accumulator

    state = nnx.eval_shape(build)
    prompts, responses = jnp.full((8, 16), PAD_ID), jnp.zeros((8, 12), int)
    batch = common.TrainExample(
        prompts, prompts > 0, responses, responses > 0, jnp.ones(8), responses * 1.0, None
    )
    with mesh:
        lowered = nnx.jit(trainers[0].create_train_step_fn()).lower(*state, batch, jnp.array(True))
    assert all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(nnx.state(state)))
    assert "dot_general" in lowered.as_text()


def test_each_epoch_is_a_fresh_order_that_a_resumed_run_repeats(configure):
    examples = [data.Example(str(index), {}) for index in range(9)]

    def order(changes, steps_done, count):
        stream = data.batches(examples, configure(changes), steps_done)
        return [index for _ in range(count) for index in next(stream)["example"].tolist()]

    whole = order({}, 0, 4)
    assert len(set(whole[:8])) == len(set(whole[8:])) == 8
    assert whole[:8] != whole[8:]
    assert order({}, 3, 1) == whole[12:]
    assert order({"data_shuffle_seed": 1}, 0, 4) != whole
    assert order({"data_shuffle_seed": None}, 0, 2) == list(range(8))


def test_overlong_prompts_are_refused_unless_filtered(run_folder, configure):
    inputs = run_folder(questions=["a" * 15, "b" * 16]) / "inputs"
    tokenizer = load_tokenizer(inputs / "model", configure())
    with pytest.raises(ConfigurationError, match=r"1 of the 2 prompts.*the longest has 17"):
        data.read_examples(inputs / "train.jsonl", tokenizer, configure())
    kept = data.read_examples(inputs / "train.jsonl", tokenizer, configure({"filter_overlong_prompts": True}))
    assert [example.prompt for example in kept] == ["a" * 15 + "</s>"]


@pytest.mark.parametrize(
    ("schedule", "ratio", "expected"),
    [
        ("constant_schedule", 0, [1, 1, 1, 1]),
        ("constant_schedule", 0.2, [0, 0.5, 1, 1]),
        ("warmup_cosine_decay_schedule", 0.2, [0, 0.5, 1, 0.5]),
    ],
)
def test_learning_rate(schedule, ratio, expected, configure):
    optimizer = {"learning_rate": 1, "schedule_type": schedule, "warmup_ratio": ratio}
    rate = learning_rate(
        configure(
            {"rl_training_config.max_steps": 10, "rl_training_config.actor_optimizer_config": optimizer}
        )
    )
    assert [float(rate(update)) for update in (0, 1, 2, 6)] == pytest.approx(expected)


def test_the_committed_schema_is_what_the_pinned_classes_give():
    committed = Path(__file__).parents[3] / "images" / "tunix-cpu" / "v1" / "schema.json"
    assert json.loads(committed.read_text()) == schema.generate()
