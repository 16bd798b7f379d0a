"""What a dry run shows of a cluster job."""

import io
import json
from dataclasses import replace
from typing import Any

from ruamel.yaml import YAML

from rl_recipes import launchers
from rl_recipes.base.problems import Problem
from rl_recipes.jobs.job import Job
from rl_recipes.launchers import cluster
from rl_recipes.launchers.cluster import planning
from rl_recipes.runs.plan import Plan


def of(job: Job, plan: Plan) -> tuple[dict[str, Any], list[Problem]]:
    """The first attempt's `job` and `manifest`, and as warnings what a launch would be refused for."""
    if plan.launcher not in launchers.CLUSTERS:
        return {}, []
    name = cluster.job_name(plan, 1)
    unready = [replace(problem, severity="warning") for problem in planning.unready(job, plan)]
    return {"job": name, "manifest": cluster.load(plan.launcher).manifest(plan, name)}, unready


def facts(plan: Plan, submission: dict[str, Any]) -> dict[str, str]:
    if not submission:
        return {}
    needs = plan.resources
    each = [plan.hardware] * (plan.hardware != "cpu") + [f"{needs['cpu']} CPUs", f"{needs['memory_gib']} GiB"]
    each += [
        f"{needs['disk_gib']} GiB of disk",
        *(f"{count} {name}" for name, count in needs["extra"].items()),
    ]
    helpers = getattr(cluster.load(plan.launcher), "HELPERS", {})
    where = ("project", "zone", "cluster", "address", "namespace", "queue")
    return {
        "job": submission["job"],
        "cluster": ", ".join(f"{name} {plan.site[name]}" for name in where if plan.site[name]),
        "runs in": cluster.image(plan) or plan.image.get("environment") or "the cluster's own python3",
        "trainers": f"{plan.nodes} × ({', '.join(each)})",
        **{role: "1 × ({cpu} CPU, {memory})".format(**size) for role, size in helpers.items()},
        "checkpoints": f"{plan.output}/checkpoints, an estimated {needs['checkpoint_gib']} GiB each",
    }


def manifest_text(submission: dict[str, Any]) -> str:
    if not submission:
        return ""
    yaml, text = YAML(), io.StringIO()
    yaml.width = 2**16
    yaml.version = (1, 1)  # Kubernetes reads YAML 1.1, in which `on` and `no` need quotes.
    yaml.dump(json.loads(json.dumps(submission["manifest"])), text)  # Through JSON, which leaves no aliases.
    return "\n\n" + text.getvalue().partition("\n")[2].rstrip()
