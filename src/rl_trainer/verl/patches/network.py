"""Patches that keep a run's Ray cluster and ranks away from the network and from other runs."""

import os
import secrets
from typing import Any

import ray

from rl_trainer.patching import around


def skip_metadata_probe(node: Any) -> None:
    """Start Ray's API server only if the dashboard is asked for. verl never calls it.

    Its usage module asks the Azure, Google and AWS metadata servers where it is, before it reads the opt-out.
    """

    @around(node.Node, "start_api_server")
    def only_on_request(start: Any, self: Any, *, include_dashboard: bool | None, **options: Any) -> None:
        if include_dashboard:
            start(self, include_dashboard=include_dashboard, **options)


def skip_autoscaler(node: Any) -> None:
    """Start no autoscaler, which holds a fixed public port. A run's own cluster never grows."""
    around(node.Node, "start_monitor")(lambda _start, _self: None)


def keep_token_out_of_home(worker: Any) -> None:
    """Hand a new cluster's access token down in a variable. Ray would save it in the user's home."""

    @around(worker, "ensure_token_if_auth_enabled")
    def ensure(original: Any, system_config: Any = None, create_token_if_missing: bool = True) -> None:
        if create_token_if_missing and "RAY_AUTH_TOKEN_PATH" not in os.environ:
            os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        original(system_config, create_token_if_missing)


def randomize_job_id(state: Any) -> None:
    """Give a random id to the job of a driver that started its own cluster.

    verl sends weights to vLLM through a socket in /tmp that is named after the job. Every new cluster counts
    jobs from 1, so two runs on one machine would load each other's weights.
    """

    @around(state, "next_job_id")
    def random_in_own_cluster(next_job_id: Any) -> Any:
        return random_job_id() if ray._private.worker._global_node.is_head() else next_job_id()


def random_job_id() -> Any:
    return ray.JobID.from_int(2**16 + secrets.randbelow(2**30))


def rendezvous_in_a_file(distributed: Any) -> None:
    """Have one machine's ranks meet in a file, because torch's TCP store listens on every interface.

    On a CPU, also name the backend `gloo`: torch refuses verl's `cpu:gloo,<device>:<backend>` there.
    """

    @around(distributed, "initialize_global_process_group_ray")
    def initialize(start: Any, timeout_second: int | None = None, backend: str | None = None) -> None:
        if os.environ.get("MASTER_ADDR") in ("127.0.0.1", "::1") and "WG_PREFIX" in os.environ:
            session = ray._private.worker._global_node.get_session_dir_path()
            group = f"{os.environ['WG_PREFIX']}-{os.environ['MASTER_PORT']}"
            os.environ.setdefault("DIST_INIT_METHOD", f"file://{session}/rendezvous-{group}")
        start(timeout_second, "gloo" if distributed.get_device_name() == "cpu" else backend)
