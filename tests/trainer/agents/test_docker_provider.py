"""A shipped task on Harbor's Docker provider, on the engine and base image of ci/with-docker."""

import asyncio
import os
import shutil
import subprocess

from rl_trainer.verl.agents import replay
from support.agents import TERMINAL, task_module

task_module(TERMINAL)


def test_a_task_scores_1_with_its_solution_and_0_with_no_action(tmp_path):
    folder = shutil.copytree(TERMINAL / "tasks/train/sum-column", tmp_path / "task")
    config = (folder / "task.toml").read_text()
    (folder / "task.toml").write_text(config.replace("debian:bookworm-slim", os.environ["RECIPE_BASE_IMAGE"]))

    def play(*commands):
        replies = replay.NEXT.join(f"```bash\n{command}\n```" for command in commands)
        settings = {"provider": "docker", "limits": {"command_s": 2, "output_bytes": 10}}
        return asyncio.run(replay.compute_score("terminal", replies, str(folder), {}, **settings))

    solved = play("ls /sys/class/net", "seq 100", "sleep 60", (folder / "solution/solve.sh").read_text())
    assert solved["observations"][:3] == ["lo", "1\n2\n3\n4\n5\n[the rest is cut]", "[stopped: out of time]"]
    assert solved["score"] == 1
    assert play()["score"] == 0
    assert not subprocess.check_output(["docker", "ps", "--all", "--quiet", "--filter", "name=rl-sandbox-"])
