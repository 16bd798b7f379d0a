"""Commands in Linux namespaces, with no network, none of the host's data, and limits.

The files live in a memory file system that only a waiting process, the keeper, has mounted. They vanish with
it, and it ends when the trainer does, so even a killed trainer leaves nothing on the disk.

Each command gets a new bubblewrap sandbox on those files, and all its processes end with it. So nothing of
the policy's is running once the verifier's folders appear.
"""

import asyncio
import os
from asyncio.subprocess import PIPE, STDOUT, Process
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

TESTS = "/tests"
TIMED_OUT, KILLED = 124, 137
PROGRAMS = ("/usr/bin", "/usr/sbin", "/usr/lib", "/usr/lib64", "/usr/libexec", "/usr/share")
"""Not all of /usr: a recipe, with its tasks' tests, may be installed in /usr/local or /usr/src."""

_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_NOBODY = 65534
_WATCH_S = 0.1
_STARTED = b"+"
"""Printed before a command, because bubblewrap's own failures have the same status as a command's."""

# The verifier has a file system of its own, so that a policy cannot keep it from running by filling one.
_KEEPER = """
mount -t tmpfs -o "$1" files /tmp && mkdir /tmp/policy /tmp/verifier &&
mount -t tmpfs -o "$1" files /tmp/verifier &&
mkdir /tmp/policy/work /tmp/policy/tmp /tmp/policy/home /tmp/policy/shm &&
cd /tmp/verifier && mkdir tests logs tmp home shm && echo + && read -r _
"""
# This shell is process 1, which ignores most signals, so the command gets another. Only now is the process
# limit set, in the sandbox's own user namespace, where it counts no other process of the same user.
_INIT = """
ulimit -u "$1" -d "$2" -c 0 -n 1024 && printf + || exit
cd "$3" 2>/dev/null
bash -c "$4"
exit $?
"""


class JailError(RuntimeError):
    """The sandbox failed, not the command."""


@dataclass(kw_only=True)
class Jail:
    workdir: str
    memory_mb: int
    storage_mb: int
    processes: int
    is_verifying: bool = False
    """From then on, commands see /tests and /logs/verifier, and a new home and /tmp."""
    _keeper: Process | None = field(default=None, init=False)

    async def open(self) -> None:
        options = f"size={self.storage_mb}m,nr_inodes={256 * self.storage_mb},mode=700"
        namespaces = ["unshare", "--user", "--map-root-user", "--mount"]
        self._keeper = keeper = await _spawn(*namespaces, "sh", "-c", _KEEPER, "keeper", options)
        assert keeper.stdout
        if not (first_line := await keeper.stdout.readline()).startswith(_STARTED):
            raise JailError(f"bubblewrap needs user namespaces, and this machine said: {first_line.decode()}")

    async def close(self) -> None:
        if keeper := self._keeper:
            self._keeper = None
            assert keeper.stdin
            keeper.stdin.close()
            await keeper.wait()

    async def run(
        self,
        command: str,
        *,
        keep: int,
        seconds: float | None,
        cwd: str | None = None,
        variables: Mapping[str, str] | None = None,
        stdin: bytes = b"",
    ) -> tuple[int, bytes]:
        """Run a command, and return its exit status and the first `keep` bytes of its output."""
        if self._keeper is None or self._keeper.returncode is not None:
            raise JailError("The sandbox's files are gone.")
        enter = ["nsenter", f"--target={self._keeper.pid}", "--user", "--mount", "--preserve-credentials"]
        arguments = [str(self.processes), str(self.memory_mb * 1024), cwd or self.workdir, command]
        sandbox = [*enter, "bwrap", *self._options(variables or {}), "bash", "-c", _INIT, "sandbox"]
        # If a spawn is cancelled, asyncio kills bubblewrap, and the command that it has forked goes on.
        spawn = asyncio.ensure_future(_spawn(*sandbox, *arguments))
        exchange = asyncio.ensure_future(_communicate(spawn, stdin, max(keep, 1000) + len(_STARTED)))
        try:
            stopped_with = await self._watch(await asyncio.shield(spawn), exchange, seconds)
        finally:
            await asyncio.shield(_stop(spawn, exchange))
        code, output = exchange.result()
        if not output.startswith(_STARTED):
            raise JailError(f"The sandbox did not start: {output.decode(errors='replace') or code}")
        return stopped_with or code, output.removeprefix(_STARTED)[:keep]

    async def _watch(
        self, process: Process, exchange: asyncio.Future[tuple[int, bytes]], seconds: float | None
    ) -> int | None:
        """Wait for the command. Returns None once it has ended, or the status to stop it with at a limit.

        The kernel limits each process's memory. Their sum would take a control group, which takes privilege.
        """
        clock = asyncio.get_running_loop().time
        started = clock()
        while not (await asyncio.wait([exchange], timeout=_WATCH_S))[0]:
            if seconds and clock() - started > seconds:
                return TIMED_OUT
            if await asyncio.to_thread(_memory_bytes, process.pid) > self.memory_mb * 2**20:
                return KILLED
        return None

    def _options(self, variables: Mapping[str, str]) -> Iterator[str]:
        yield from ("--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL")
        yield from ("--as-pid-1", "--die-with-parent", "--new-session", "--hostname", "sandbox", "--clearenv")
        for name, value in {"PATH": _PATH, "HOME": "/root", "LANG": "C.UTF-8", **variables}.items():
            yield from ("--setenv", name, value)
        for path in (*PROGRAMS, "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache"):
            is_link = Path(path).is_symlink()
            yield from (
                ("--symlink", str(Path(path).readlink()), path) if is_link else ("--ro-bind-try", path, path)
            )
        yield from ("--proc", "/proc", "--dev", "/dev", "--bind", "/tmp/policy/work", self.workdir)
        own = {"tmp": "/tmp", "home": "/root", "shm": "/dev/shm"}
        if self.is_verifying:
            own |= {"tests": TESTS, "logs": "/logs/verifier"}
        for name, path in own.items():
            yield from ("--bind", f"/tmp/{'verifier' if self.is_verifying else 'policy'}/{name}", path)
        # Both are memory file systems of no set size.
        yield from ("--remount-ro", "/dev", "--remount-ro", "/")


async def _spawn(*command: str) -> Process:
    # The kernel applies no process limit to root.
    drop = (
        ["setpriv", f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups"] if os.geteuid() == 0 else []
    )
    return await asyncio.create_subprocess_exec(
        *drop, *command, stdin=PIPE, stdout=PIPE, stderr=STDOUT, cwd="/", env={"PATH": _PATH}
    )


async def _communicate(spawn: asyncio.Future[Process], stdin: bytes, keep: int) -> tuple[int, bytes]:
    process = await spawn
    assert process.stdin and process.stdout
    with suppress(ConnectionError, RuntimeError):  # It has already ended.
        process.stdin.write(stdin)
        process.stdin.close()
    output = bytearray()
    while chunk := await process.stdout.read(2**16):
        output += chunk[: keep - len(output)]
    return await process.wait(), bytes(output)


async def _stop(spawn: asyncio.Future[Process], exchange: asyncio.Future[tuple[int, bytes]]) -> None:
    while not exchange.done():
        _kill(await spawn)
        await asyncio.wait([exchange], timeout=_WATCH_S)


def _kill(process: Process) -> None:
    """Kill process 1 of the sandbox, which ends all the others. bubblewrap then collects it and exits.

    Before there is one, this does nothing: to kill bubblewrap as it forks would leave that process an orphan.
    """
    with suppress(psutil.NoSuchProcess):
        if process.returncode is None:
            for each in psutil.Process(process.pid).children():
                each.kill()


def _memory_bytes(pid: int) -> int:
    total = 0
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                total += process.memory_info().rss
    return total
