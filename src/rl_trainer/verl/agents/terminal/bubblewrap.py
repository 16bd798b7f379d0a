"""A Harbor provider that needs no daemon, image or privilege: a task's files, and the host's programs."""

import io
import tarfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from shlex import quote
from typing import Any

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities

from rl_trainer.verl.agents.terminal import jail

_TRANSFER_S = 120
# Through a link to /tests, a verifier would compare its expected answer with itself. A folder that can be
# entered but not listed would hide one.
_REMOVE_OUTWARD_LINKS = r"""
find "$WORK" -type d -perm -u=x ! -perm -u=r -exec chmod u+r {} \; -o -type l -exec bash -c '
    for link; do
        case $(realpath -m -- "$link")/ in
            "$WORK"/* | /usr/*) ;;
            *) chmod u+w "${link%/*}"; rm -f -- "$link" ;;
        esac
    done' - {} +
true
"""


class BubblewrapEnvironment(BaseEnvironment):
    def __init__(self, *args: Any, processes: int, output_bytes: int, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        wanted = self.task_env_config
        self.output_bytes = output_bytes
        self.jail = jail.Jail(
            workdir=wanted.workdir,
            memory_mb=wanted.memory_mb,
            storage_mb=wanted.storage_mb,
            processes=processes,
        )

    @staticmethod
    def type() -> str:
        return "bubblewrap"

    @property
    def capabilities(self) -> Any:
        return EnvironmentCapabilities(disable_internet=True)

    def _validate_definition(self) -> None:
        if any(self.environment_dir.resolve().is_relative_to(folder) for folder in jail.PROGRAMS):
            raise ValueError(f"A sandbox can read {self.environment_dir.parent}, and so its tests. Move it.")

    async def start(self, force_build: bool) -> None:
        await self.jail.open()
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        await self.jail.close()

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> Any:
        variables = self._merge_env(env) or {}
        code, output = await self.jail.run(
            command, cwd=cwd, variables=variables, seconds=timeout_sec, keep=self.output_bytes
        )
        return ExecResult(stdout=output.decode(errors="replace"), return_code=code)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        if target_dir == jail.TESTS:  # This is how Harbor's verifier begins.
            await self._transfer(f"cd /; export WORK={quote(self.jail.workdir)}{_REMOVE_OUTWARD_LINKS}")
            self.jail.is_verifying = True
        await self._upload({path.name: path for path in Path(source_dir).iterdir()}, target_dir)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        target = PurePosixPath(target_path)
        await self._upload({target.name: Path(source_path)}, str(target.parent))

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        archive = await self._transfer(f"tar -c -C {quote(source_dir)} .")
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extractall(target_dir, [member for member in tar if member.isfile()], filter="data")

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        Path(target_path).write_bytes(await self._transfer(f"cat -- {quote(source_path)}"))

    async def _upload(self, files: Mapping[str, Path], folder: str) -> None:
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for name, path in files.items():
                tar.add(path, name)
        command = f"mkdir -p {quote(folder)} && tar -x --no-same-owner -C {quote(folder)}"
        await self._transfer(command, archive.getvalue())

    async def _transfer(self, command: str, stdin: bytes = b"") -> bytes:
        """Run a command that moves files inside the jail, so that no link can lead to the host's."""
        code, output = await self.jail.run(
            command, stdin=stdin, seconds=_TRANSFER_S, keep=2 * self.jail.storage_mb * 2**20
        )
        if code:
            raise jail.JailError(f"`{command}` ended with {code}: {output[-300:].decode(errors='replace')}")
        return output
