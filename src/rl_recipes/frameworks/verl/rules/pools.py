"""Teachers, reward models and separate rollouts run on GPUs of their own, beside the trainer's."""

from collections.abc import Iterator

from rl_recipes.base.problems import Problem
from rl_recipes.base.settings import COMMAND_LINE
from rl_recipes.frameworks.verl.config import ACTOR, ROLLOUT, Config
from rl_recipes.frameworks.verl.layout import TEACHERS, TRAIN_BATCH, Engine, Layout
from rl_recipes.frameworks.verl.rules import devices
from rl_recipes.frameworks.verl.rules.wording import count, suggest

MODE = "trainer.v1.trainer_mode"

# The key that asks for a pool, the values with and without one, and the section that sizes it.
POOLS = (
    ("distillation.enabled", True, False, "distillation"),
    ("reward.reward_model.enable_resource_pool", True, False, "reward.reward_model"),
    (MODE, "separate_async", "sync", ROLLOUT),
)


def engine_is_named(layout: Layout, config: Config, engine: Engine) -> Iterator[Problem]:
    key = f"{engine.section}.name"
    if config.get(key) is None:
        name = "cpu" if layout.job.hardware.kind == "cpu" and engine.section == ROLLOUT else "vllm"
        message = "The inference engine is not named, and verl has no default."
        yield config.problem(key, message, suggest({config.source(key): name}))


def pool_has_gpus(config: Config) -> Iterator[Problem]:
    for switch, on, _, section in POOLS:
        for key in (f"{section}.nnodes", f"{section}.n_gpus_per_node"):
            if config[switch] == on and config[key] == 0:
                message = f"{switch} asks for a separate pool of GPUs, but {key} is 0."
                yield config.problem(key, message, suggest({key: 1}))


def teacher_is_named(config: Config, teacher: str) -> Iterator[Problem]:
    wanted = {"model_path": "the teacher's model"}
    if teacher != f"{TEACHERS}.teacher_model":
        wanted["key"] = "the value of distillation.teacher_key in the rows that it teaches"
    for name, meaning in wanted.items():
        if config.get(key := f"{teacher}.{name}") is None:
            yield config.problem(key, f"This teacher has no {name}.", f"Set it to {meaning}.")


def teachers_fill_pool(layout: Layout, config: Config) -> Iterator[Problem]:
    teachers = layout.teachers()
    if teachers in ([], [f"{TEACHERS}.teacher_model"]):
        return  # verl counts a lone teacher's replicas itself
    sizes = [
        (config.get(f"{each}.num_replicas") or 0, layout.replica_gpus(f"{each}.inference"))
        for each in teachers
    ]
    used = sum(replicas * gpus for replicas, gpus in sizes)
    pool = config["distillation.n_gpus_per_node"] * config["distillation.nnodes"]
    if pool and used != pool:
        terms = " + ".join(f"{replicas} × {gpus}" for replicas, gpus in sizes)
        yield config.problem(
            "distillation.n_gpus_per_node",
            f"The teachers' replicas take {terms} = {count(used, 'GPU')}, but their pool has {pool}.",
            "Make them equal, with the teachers' num_replicas or the pool's n_gpus_per_node and nnodes.",
        )


def separate_rollout_keeps_step(layout: Layout, config: Config) -> Iterator[Problem]:
    if config[MODE] != "separate_async":
        return
    updates = config["trainer.v1.separate_async.parameter_sync_step"]
    mini = config[f"{ACTOR}.ppo_mini_batch_size"]
    if config[TRAIN_BATCH] != updates * mini:
        message = (
            f"With separate_async, train_batch_size must be parameter_sync_step {updates} × "
            f"ppo_mini_batch_size {mini} = {updates * mini}."
        )
        yield config.problem(TRAIN_BATCH, message, suggest({TRAIN_BATCH: updates * mini}))
    if config[key := f"{ROLLOUT}.checkpoint_engine.backend"] == "naive":
        message = (
            "The naive backend hands weights over within a GPU, and separate_async must send them to others."
        )
        fix, job = suggest({key: "nccl"}), layout.job
        if job.recipe and (missing := devices.missing_package("nccl", job.image)):
            fix += (
                f" That needs {missing}, so also give the target an image that has it, such as verl-cuda@v2."
            )
        yield config.problem(key, message, fix)


def hardware_holds_every_pool(layout: Layout, config: Config) -> Iterator[Problem]:
    if layout.job.recipe is None:
        return  # a bare command line's hardware is the trainer's part of a larger cluster
    for switch, on, off, _ in POOLS:
        if config[switch] != on:
            continue
        message = f"This asks for a separate pool of GPUs, but the trainer takes all of {layout.job.hardware}"
        if layout.job.declared.origins.get(switch) == COMMAND_LINE:
            yield config.problem(switch, f"{message}, so Ray would never find it.", suggest({switch: off}))
        else:  # A recipe that says so itself was written for a larger cluster.
            fix = "Run it on a Ray cluster that has the pool's GPUs as well, or Ray waits for ever."
            yield config.problem(switch, f"{message}.", fix, "warning")
