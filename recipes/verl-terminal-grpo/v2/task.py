"""Terminal tasks: the policy runs one shell command a turn, and the task's verifier judges what it left."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_trainer.verl import agents
from rl_trainer.verl.agents import terminal

DATA_SOURCE = "terminal"
COLUMNS: dict[str, list[str]] = {"instruction": [], "task": []}

RULES = (
    "You work in a Linux terminal. In each turn, write one command in a block like this:\n"
    "```bash\nls -l\n```\n"
    "You will be shown its output. Each command runs in a new shell, and files stay. "
    "When the task is done, reply without a block."
)

_BLOCK = re.compile(r"```([^\s`]*)[ \t]*\n(.*?)^[ \t]*```", re.DOTALL | re.MULTILINE)
_SHELLS = ("bash", "sh", "shell", "")


def example(row: Mapping[str, Any]) -> tuple[list[dict[str, str]], str]:
    """The prompt, and the task's folder beside this file."""
    prompt = [{"role": "system", "content": RULES}, {"role": "user", "content": row["instruction"]}]
    return prompt, row["task"]


def probes(ground_truth: str, extra_info: Mapping[str, Any]) -> list[str]:
    """For `recipe try`: the task's own solution, if it has one."""
    return [f"```bash\n{solution}\n```"] if (solution := extra_info.get("solution")) else []


@dataclass(frozen=True, kw_only=True)
class TaskSettings(terminal.TerminalSettings):
    command_credit: float = agents.setting(0.0, minimum=0, maximum=1)
    """The least reward of an episode in which a command succeeded, for a model that solves no task."""


class Environment(agents.Environment):
    Settings = TaskSettings

    @classmethod
    def check(cls, settings: TaskSettings, context: agents.Context) -> Iterator[agents.Mistake]:
        return terminal.check(settings, context)

    def __init__(self, settings: TaskSettings, ground_truth: str, extra_info: Mapping[str, Any]) -> None:
        super().__init__(settings, ground_truth, extra_info)
        programs = extra_info.get("programs", "").splitlines()
        self.sandbox = terminal.Sandbox(Path(__file__).parent / ground_truth, settings, programs)
        self.exit_codes: list[int] = []

    async def reset(self) -> None:
        await self.sandbox.start()

    async def step(self, action: str) -> str | None:
        if "```" not in action:
            return None
        commands = [text for language, text in _BLOCK.findall(action) if language in _SHELLS]
        if not commands:
            return "That holds no whole ```bash block, so nothing was run."
        output = await self.sandbox.run(commands[0])
        self.exit_codes.append(output.exit_code)
        if self.sandbox.seconds_left <= 0:
            return None
        status = "[stopped: out of time]" if output.timed_out else f"[exit status {output.exit_code}]"
        lines = [output.text.rstrip(), "[the rest is cut]" * output.is_cut, status * bool(output.exit_code)]
        return "\n".join(filter(None, lines)) or "[no output]"

    async def score(self) -> dict[str, float]:
        verdict = await self.sandbox.verify()
        credit = self.settings.command_credit * (0 in self.exit_codes)
        reward = max(verdict, credit) if credit else verdict
        return {"score": reward, "verifier": verdict, "commands": len(self.exit_codes)}

    async def close(self) -> None:
        await self.sandbox.stop()
