"""Every change that we make to verl's and Ray's internals, each with its reason.

A patch is a function of the module that it changes. It runs when that module is first imported, so no process
pays for a module that it does not use. tests/trainer/verl/test_patches.py fails when upstream's side moves.
"""

import functools
import logging
import os
import secrets
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import ray
import wrapt

from rl_trainer import masking
from rl_trainer.verl import report

Patch = tuple[str, Callable[[Any], None]]

POLL_SECONDS = 0.2


class RolloutError(RuntimeError):
    """An agent loop or a reward function raised. The message ends with its traceback."""


def install(patches: Iterable[Patch]) -> None:
    for module, patch in patches:
        wrapt.register_post_import_hook(patch, module)


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace `owner.name` with the decorated function, which receives the original as its first argument."""
    original = getattr(owner, name)

    def replace(function: Callable[..., Any]) -> None:
        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs)

        setattr(owner, name, patched)

    return replace


def no_metadata_probe(node: Any) -> None:
    """Ray starts its API server even with the dashboard off, for a usage module that asks the Azure, Google
    and AWS metadata servers which cloud this is before it looks at the opt-out. verl never calls that server.
    """

    @around(node.Node, "start_api_server")
    def only_on_request(start: Any, self: Any, *, include_dashboard: bool | None, **options: Any) -> None:
        if include_dashboard:
            start(self, include_dashboard=include_dashboard, **options)


def no_autoscaler(node: Any) -> None:
    """A cluster that the trainer starts for itself never grows, and the monitor holds a fixed public port."""
    around(node.Node, "start_monitor")(lambda _start, _self: None)


def token_for_one_run(worker: Any) -> None:
    """Ray saves a new cluster's access token in the user's home. Its processes can inherit one instead."""

    @around(worker, "ensure_token_if_auth_enabled")
    def ensure(original: Any, system_config: Any = None, create_token_if_missing: bool = True) -> None:
        if create_token_if_missing and "RAY_AUTH_TOKEN_PATH" not in os.environ:
            os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        original(system_config, create_token_if_missing)


def distinct_job_id(state: Any) -> None:
    """verl sends weights to vLLM through a socket in /tmp that is named after the Ray job. Every new cluster
    counts jobs from 1, so two runs on one machine would load each other's weights.
    """

    @around(state, "next_job_id")
    def random_in_own_cluster(next_job_id: Any) -> Any:
        if not ray._private.worker._global_node.is_head():
            return next_job_id()
        return ray.JobID.from_int(2**16 + secrets.randbelow(2**30))


def private_rendezvous(distributed: Any) -> None:
    """torch's TCP store always listens on every interface, so one machine's ranks meet in a file.

    verl also spells the backend `cpu:gloo,<device>:<backend>`, which torch refuses for the CPU.
    """

    @around(distributed, "initialize_global_process_group_ray")
    def initialize(start: Any, timeout_second: int | None = None, backend: str | None = None) -> None:
        if os.environ.get("MASTER_ADDR") in ("127.0.0.1", "::1") and "WG_PREFIX" in os.environ:
            session = ray._private.worker._global_node.get_session_dir_path()
            group = f"{os.environ['WG_PREFIX']}-{os.environ['MASTER_PORT']}"
            os.environ.setdefault("DIST_INIT_METHOD", f"file://{session}/rendezvous-{group}")
        start(timeout_second, "gloo" if distributed.get_device_name() == "cpu" else backend)


def critic_follows_its_config(model: Any) -> None:
    """The critic's loader insists on flash-attn, which PyPI has only as source, whatever the settings say."""

    @around(model, "load_valuehead_model")
    def load(
        original: Any, local_path: str, torch_dtype: Any, model_config: Any, trust_remote_code: bool
    ) -> Any:
        from transformers import MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING, AutoModelForTokenClassification

        if type(model_config) not in MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING:
            return original(local_path, torch_dtype, model_config, trust_remote_code)
        return AutoModelForTokenClassification.from_pretrained(
            local_path, dtype=torch_dtype, config=model_config, trust_remote_code=trust_remote_code
        )


def seeded_models_with_packed_attention(fsdp: Any) -> None:
    """verl draws the value head and LoRA adapters unseeded, and has no hook on a built model.

    The attention is swapped here, not named in `override_config`, because verl saves that into each
    checkpoint's config.json, which must stay loadable without this plugin.
    """

    @around(fsdp.FSDPEngine, "_build_module")
    def build(original: Any, self: Any) -> Any:
        import torch

        from rl_trainer.verl.attention import use_packed_attention

        torch.manual_seed(self.engine_config.seed)
        model = original(self)
        use_packed_attention(model, sequence_parallel=self.use_ulysses_sp)
        return model


def keep_rollout_errors(agent_loop: Any) -> None:
    """An agent loop's or reward function's exception is only logged. Leave it on the prompt's tag."""
    run = agent_loop.AgentLoopWorker._run_agent_loop

    @functools.wraps(run)
    async def keep_error(self: Any, sampling_params: Any, trajectory: Any, **row: Any) -> Any:
        import transfer_queue

        try:
            return await run(self, sampling_params, trajectory, **row)
        except (Exception, SystemExit) as error:
            trainer = self.config.trainer
            if trainer.use_v1 and not trainer.v1.sampler.sync_refill_failed_groups:
                partition = "val" if trajectory["validate"] else "train"
                tag = {"error": traceback.format_exc()}
                await transfer_queue.async_kv_put(key=row["uid"], partition_id=partition, tag=tag)
            if isinstance(
                error, SystemExit
            ):  # It would stop the event loop, and the trainer would wait for ever.
                raise RolloutError("An agent loop or reward function called exit().") from error
            raise

    agent_loop.AgentLoopWorker._run_agent_loop = keep_error


def fail_on_rollout_errors(replay: Any) -> None:
    """The trainer pads a failed group with dummies and trains on. Stop instead, with the error kept above."""

    @around(replay.ReplayBuffer, "_sync_metadata_from_transfer_queue")
    def sync(original: Any, self: Any) -> None:
        original(self)
        for partition, failed in self.failure_keys.items():
            for tag in replay.tq.kv_list(partition)[partition].values() if failed else ():
                if "error" in tag:
                    raise RolloutError(f"An agent loop or reward function failed.\n{tag['error']}")


def batches_in_prompt_order(replay: Any) -> None:
    """A batch's rows come in the order in which they finished, so one seed gives different mini-batches."""

    @around(replay.ReplayBuffer, "_materialize_batch")
    def materialize(original: Any, self: Any, partition: str, uids: list[str], rows: dict[str, Any]) -> Any:
        submitted = {uid: place for place, uid in enumerate(self.prompt_global_steps[partition])}

        def place(key: str) -> tuple[int, ...]:
            uid, *session_and_output = key.split("_")
            return submitted[uid], *map(int, session_and_output)

        keys = sorted((key for key in rows if key.split("_")[0] in submitted), key=place)
        return original(self, partition, uids, {key: rows[key] for key in keys})


def prompt_polling(replay: Any) -> None:
    """The trainer looks for finished rollouts every 2 s: devices idle, and `timing_s/gen` is rounded up."""

    @around(replay.ReplayBuffer, "__init__")
    def initialize(original: Any, *args: Any, **options: Any) -> None:
        original(*args, **{"poll_interval": POLL_SECONDS, **options})


def record_metrics(tracking: Any) -> None:
    """verl's list of loggers is closed, and its `file` logger truncates on resume.

    It also sends each logger the settings with `${oc.env:…}` resolved, secrets and all.
    """

    @around(tracking.Tracking, "__init__")
    def initialize(original: Any, self: Any, *args: Any, config: Any = None, **options: Any) -> None:
        original(self, *args, config=masking.masked(config), **options)
        if config and "actor_rollout_ref" in config:
            self.logger["rl_trainer"] = report.Logger(config)


def record_samples(base: Any) -> None:
    """verl can dump every response of every step, or none. The report wants a few."""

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


def cpu_rollout(base: Any) -> None:
    """Replicas have a public registry, but the engines that receive the weights do not."""
    base._ROLLOUT_REGISTRY["cpu", "async"] = "rl_trainer.verl.cpu.rollout.Rollout"


def cpu_engine(fsdp: Any) -> None:
    """The reference model is always offloaded to pinned memory, which needs a GPU. And see `cpu.kernels`."""
    around(fsdp, "CPUOffloadPolicy")(lambda _policy, **_options: None)

    @around(fsdp.FSDPEngine, "_build_module")
    def build(original: Any, self: Any) -> Any:
        from rl_trainer.verl.cpu.kernels import use_onednn

        return use_onednn(original(self))


def no_router(router: Any) -> None:
    """The router is a process that imports all of verl. On a CPU, the first replica takes its place."""
    around(router, "get_router_handle")(lambda _start, servers, **_options: next(iter(servers.values())))


def no_reward_workers(reward_loop: Any) -> None:
    """Each is a process that imports all of verl. On a CPU, `cpu.agents` runs the same class itself."""

    @around(reward_loop.RewardLoopManager, "_init_reward_loop_workers")
    def start_none(_start: Any, self: Any) -> None:
        self.reward_loop_workers = []


def trainer_in_the_driver(actor: Any) -> None:
    """verl's driver hands the trainer to an actor, which imports all of verl again, and then only waits.

    The actor stays on someone else's cluster, and where the runtime environment is more than variables.
    """

    @around(actor.ActorClass, "remote")
    def start(remote: Any, self: Any, *args: Any, **options: Any) -> Any:
        runner = self.__ray_actor_class__
        if runner.__name__ != "TaskRunnerV1" or os.environ.get("RAY_ADDRESS") != "local":
            return remote(self, *args, **options)
        needs = dict(ray.get_runtime_context().runtime_env)
        variables = needs.pop("env_vars", {})
        if any(needs.values()):
            return remote(self, *args, **options)

        import torch

        os.environ.update(variables)
        torch.set_num_threads(1)  # As in an actor, which also has none of Hydra's logging.
        logging.getLogger().setLevel(logging.WARNING)
        return SimpleNamespace(run=SimpleNamespace(remote=lambda config: ray.put(runner().run(config))))


def queue_starts_meanwhile(base: Any) -> None:
    """verl waits for its queue's two actors to import torch, one after the other, and only then starts the
    workers. Nothing uses the queue before the checkpoint is loaded.
    """
    starting: list[Future[Any]] = []

    @around(base.tq, "init")
    def start(init: Any, conf: Any = None) -> None:
        if conf is None:  # It only connects.
            once_started(init)
        else:
            starting.append(ThreadPoolExecutor(1).submit(init, conf))

    def once_started(original: Any, *args: Any) -> Any:
        while starting:
            starting.pop().result()
        return original(*args)

    around(base.PPOTrainer, "_load_checkpoint")(once_started)
    around(base.tq, "close")(once_started)


def rollout_worker(llm_client: Any) -> Any:
    """The Ray actor that `no_router` left with verl's client."""
    return llm_client._load_balancer


def local_agent_worker(session: Callable[[dict[str, Any], int], AbstractContextManager[None]]) -> Any:
    """verl's agent worker as a plain class, with each rollout inside `session(trajectory, number in group)`.

    Upstream offers it only as a Ray actor.
    """
    from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopWorkerTQ

    class Worker(AgentLoopWorkerTQ.__ray_actor_class__):
        async def _run_agent_loop(self, sampling_params: Any, trajectory: Any, **row: Any) -> Any:
            with session(trajectory, row["session_id"]):
                return await super()._run_agent_loop(sampling_params, trajectory, **row)

    return Worker


def cpu_quota() -> int:
    """The cores that this container may use. torch counts the host's, and Ray's count has no public name."""
    return max(1, int(ray._private.utils.get_num_cpus(override_docker_cpu_warning=True)))


FSDP = "verl.workers.engine.fsdp.transformer_impl"
TRAINER = "verl.trainer.ppo.v1.trainer_base"
REPLAY = "verl.trainer.ppo.v1.replay_buffer"

EVERYWHERE: tuple[Patch, ...] = (
    ("ray._private.node", no_metadata_probe),
    ("ray._private.node", no_autoscaler),
    ("ray._private.worker", token_for_one_run),
    ("ray._private.state", distinct_job_id),
    ("verl.utils.distributed", private_rendezvous),
    ("verl.utils.model", critic_follows_its_config),
    (FSDP, seeded_models_with_packed_attention),
    ("verl.experimental.agent_loop.agent_loop", keep_rollout_errors),
    (REPLAY, fail_on_rollout_errors),
    (REPLAY, batches_in_prompt_order),
    (REPLAY, prompt_polling),
    ("verl.utils.tracking", record_metrics),
    (TRAINER, record_samples),
)
ON_CPU: tuple[Patch, ...] = (
    ("verl.workers.rollout.base", cpu_rollout),
    ("verl.workers.rollout.router", no_router),
    ("verl.experimental.reward_loop.reward_loop", no_reward_workers),
    ("ray.actor", trainer_in_the_driver),
    (TRAINER, queue_starts_meanwhile),
    (FSDP, cpu_engine),
)
