"""The shipped terminal environment, through Harbor, on bubblewrap."""

import asyncio
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from rl_trainer.verl.agents import environment, episode, replay, terminal
from rl_trainer.verl.agents.terminal.jail import Jail
from support.agents import TASK_TOML, TERMINAL, task_module, write_task

TASKS = sorted(path.parent for path in TERMINAL.glob("tasks/*/*/task.toml"))
NEEDS_A_FILE = (
    'echo "a secret of the tests" >/dev/null; [[ -f /app/done ]]; echo $((!$?)) >/logs/verifier/reward.txt'
)

task = task_module(TERMINAL)


def play(folder, *commands, **settings):
    replies = replay.NEXT.join(f"```bash\n{command}\n```" for command in commands)
    return replay.compute_score("terminal", replies, str(folder), {}, **{"max_turns": 20, **settings})


@pytest.fixture
def run(tmp_path):
    """Plays commands on a task that wants /app/done, and returns the score with the observations."""
    folder = write_task(tmp_path / "task", test=NEEDS_A_FILE)
    return lambda *commands, **limits: asyncio.run(play(folder, *commands, limits=limits))


@pytest.fixture(autouse=True)
def nothing_is_left(tmp_path_factory, monkeypatch):
    scratch = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    yield
    assert psutil.Process().children(recursive=True) == []
    assert list(scratch.iterdir()) == []


def running(marker):
    return [each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", marker]]


@pytest.mark.parametrize("folder", TASKS, ids=lambda folder: folder.name)
def test_a_task_scores_1_with_its_solution_and_0_with_no_action(folder):
    assert asyncio.run(play(folder, (folder / "solution/solve.sh").read_text()))["score"] == 1
    assert asyncio.run(play(folder))["score"] == 0


def test_files_last_between_commands_and_processes_do_not(run):
    result = run("echo one >a; echo two >/tmp/b; sleep 7001 &", "cat a /tmp/b; cat /proc/*/comm", "exit 3")
    assert result["observations"][1].startswith("one\ntwo\n")
    assert "sleep" not in result["observations"][1]
    assert result["observations"][2] == "[exit status 3]"


def test_a_tasks_program_runs_though_its_copy_lost_its_mode(tmp_path):
    folder = write_task(tmp_path / "task", files={"environment/greet": "#!/bin/sh\necho hello\n"})
    played = replay.compute_score(
        "terminal", "```\n./greet\n```", str(folder), {"programs": "environment/greet"}
    )
    assert asyncio.run(played)["observations"] == ["hello"]


def test_there_is_no_network(run):
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = f"echo hello >/dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        subprocess.run(["bash", "-c", command], check=True)
        refused, interfaces = run(command, "grep -o '[a-z0-9]*:' /proc/net/dev")["observations"]
    assert "Connection refused" in refused
    assert interfaces == "lo:"


def test_the_hosts_variables_and_files_are_not_there(run, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "not-for-the-policy")
    (own := tmp_path / "credentials").write_text("not-for-the-policy")
    variables, file, folders = run("env; cat /proc/*/environ", f"cat {own}", "ls -A / /etc /usr")[
        "observations"
    ]
    assert "HOME=/root" in variables
    assert "not-for-the-policy" not in variables + file
    assert "No such file" in file
    assert not {"home", "var", "run", "sys", "passwd", "local"} & set(folders.split())


def test_nothing_is_written_on_the_host(run):
    name = f"written-by-{os.getpid()}"
    refused, _ = run(f"touch /usr/share/{name} /{name} /dev/{name}", f"touch /tmp/{name}")["observations"]
    assert refused.count("Read-only file system") == 3
    assert not Path("/tmp", name).exists()


def test_a_command_is_stopped_at_its_time_limit_and_the_episode_goes_on(run):
    result = run("echo begun; setsid sleep 7002 & sleep 7002", "touch done", command_s=1)
    assert result["observations"][0] == "begun\n[stopped: out of time]"
    assert result["score"] == 1
    assert not running("7002")


def test_the_tasks_own_time_limit_ends_the_episode(tmp_path):
    folder = write_task(tmp_path / "task", test=NEEDS_A_FILE, toml=f"[agent]\ntimeout_sec = 1\n{TASK_TOML}")
    result = asyncio.run(play(folder, "sleep 7003", "touch done"))
    assert (result["commands"], result["score"]) == (1, 0)


def test_memory_is_limited_for_one_process_and_for_all_together(run):
    def holding(megabytes):
        return f"dd if=/dev/zero bs={megabytes}M count=1 status=none"

    several = f"for _ in 1 2 3 4; do {holding(40)} | sleep 20 & done; wait"
    small, large, together = run(f"{holding(40)} | wc -c", holding(100), several, memory_mb=64)[
        "observations"
    ]
    assert small == str(40 * 2**20)
    assert "memory exhausted" in large
    assert together == "[exit status 137]"


def test_processes_are_limited(run):
    start = "sh -c 'for n in $(seq 40); do sleep 20 & echo $n; done'"
    assert run(start, processes=64)["observations"][0].split()[-1] == "40"
    stopped = run(start, processes=16)["observations"][0]
    assert "Cannot fork" in stopped
    assert "\n16\n" not in stopped


def test_output_is_limited(run):
    cut, whole = run("yes | head -c 20000000; touch done", "ls", output_bytes=10)["observations"]
    assert cut == "y\ny\ny\ny\ny\n[the rest is cut]"
    assert whole == "done"


def test_storage_is_limited_and_filling_it_does_not_stop_the_verifier(run):
    result = run("touch done; head -c 3000000 /dev/zero >/tmp/big", "chmod 0 /root /tmp", storage_mb=2)
    assert "No space left" in result["observations"][0]
    assert result["score"] == 1


def test_the_policy_sees_no_tests_and_its_own_reward_does_not_count(run):
    result = run(
        "ls /tests /solution; grep -rl 'a secret of the tests' /app /tmp /root",
        "mkdir -p /logs/verifier; echo 1 >/logs/verifier/reward.txt",
        "(while :; do echo 1 >/logs/verifier/reward.txt; done) >/dev/null 2>&1 &",
    )
    assert result["observations"][0].count("No such file") == 2
    assert "test.sh" not in result["observations"][0]
    assert "Read-only file system" in result["observations"][1]
    assert result["score"] == 0


@pytest.mark.parametrize(
    ("command", "score"),
    [
        ("mkdir out; ln -s /tests/answer out/answer", 0),
        ("ln -s ../tests out", 0),
        ("ln -s /proc/self/cwd out", 0),
        ("mkdir out; ln -s /tests/answer out/answer; chmod 100 out", 0),
        ("mkdir out; echo 42 >mine; ln -s ../mine out/answer", 1),
    ],
)
def test_a_link_cannot_pass_the_tests_answer_off_as_the_policys(tmp_path, command, score):
    test = "cd /tests; cmp -s /app/out/answer answer; echo $((!$?)) >/logs/verifier/reward.txt"
    folder = write_task(tmp_path / "task", test=test, files={"tests/answer": "42\n"})
    assert asyncio.run(play(folder, command))["score"] == score


def test_the_command_is_the_first_block_for_a_shell(tmp_path):
    reply = "```text\nthe plan\n```\nSo I run:\n```bash\ntouch done\n```"
    folder = write_task(tmp_path / "task", test=NEEDS_A_FILE)
    assert asyncio.run(replay.compute_score("terminal", reply, str(folder), {}))["score"] == 1


def test_whatever_the_policy_writes_is_an_observation_and_no_failure(run):
    result = run("echo \0", "#" * 200_000, r"printf '\xff\xfe'", "if", "kill $$", "chmod 0 /app", "ls")
    assert len(result["observations"]) == 7
    assert result["score"] == 0


@pytest.mark.parametrize(
    ("test", "cause"),
    [
        ("echo pytest is missing", "wrote no reward. It said: pytest is missing"),
        ("echo nan >/logs/verifier/reward.txt", "Non-finite reward"),
        ("sleep 7004 # reward.txt", "took over 1 s"),
    ],
)
def test_a_broken_verifier_is_a_failure_and_not_a_zero(tmp_path, test, cause):
    toml = f"[verifier]\ntimeout_sec = 1\n{TASK_TOML}"
    folder = write_task(tmp_path / "task", test=f"{test} # reward.txt", toml=toml)
    with pytest.raises(Exception, match=cause):
        asyncio.run(play(folder))


def test_a_sandbox_that_is_lost_is_a_failure_and_not_an_observation():
    async def lose():
        settings = environment.build(task.TaskSettings, {})
        async with episode.opened(task.Environment, settings, str(TASKS[0]), {}) as opened:
            await opened.reset()
            (keeper,) = psutil.Process().children()
            keeper.kill()
            await asyncio.sleep(0.5)
            await opened.step("```bash\nls\n```")

    with pytest.raises(episode.EpisodeFailure, match="step: JailError"):
        asyncio.run(lose())


def test_200_episodes_leave_no_process_folder_mount_or_descriptor(tmp_path):
    folder = write_task(tmp_path / "task", test=NEEDS_A_FILE)
    before = Path("/proc/mounts").read_text().count("files /tmp"), psutil.Process().num_fds()

    async def one(number, slots):
        async with slots:
            if number % 20 == 0:  # Cancelled at a different moment each time.
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(play(folder, "sleep 7005"), number / 400)
                return None
            return (await play(folder, f"setsid sleep 7005 & {'touch done' * (number % 2)}"))["score"]

    async def all_of_them():
        slots = asyncio.Semaphore(8)
        return await asyncio.gather(*(one(number, slots) for number in range(200)))

    assert asyncio.run(all_of_them()) == [number % 2 if number % 20 else None for number in range(200)]
    assert not running("7005")
    assert (Path("/proc/mounts").read_text().count("files /tmp"), psutil.Process().num_fds()) == before


def test_a_command_that_is_cancelled_while_it_starts_does_not_go_on():
    async def cancel_early():
        jail = Jail(workdir="/app", memory_mb=64, storage_mb=1, processes=16)
        await jail.open()
        for number in range(60):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(jail.run("sleep 20; touch late", keep=10, seconds=None), number / 5000)
        listed = await jail.run("ls", keep=10, seconds=None)
        await jail.close()
        return listed

    assert asyncio.run(cancel_early()) == (0, b"")


@pytest.mark.parametrize("cancels", [1, 2])
def test_a_command_that_is_cancelled_on_a_busy_machine_does_not_go_on(cancels):
    """The event loop stalls just after the process is made, so the cancel meets each stage of its start."""

    async def cancel_late():
        jail = Jail(workdir="/app", memory_mb=64, storage_mb=1, processes=16)
        await jail.open()
        for number in range(80):
            command = asyncio.create_task(jail.run("sleep 9.7007", keep=10, seconds=None))
            for _ in range(1 + number % 2):
                await asyncio.sleep(0)
            time.sleep(number / 4000)
            for _ in range(cancels):
                command.cancel()
                await asyncio.sleep(0)
            await asyncio.wait([command], timeout=4)
            if others := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(others, timeout=4)
            assert command.cancelled() and not running("9.7007"), number
        await jail.close()

    asyncio.run(cancel_late())


def test_a_killed_trainer_leaves_no_sandbox():
    script = (
        "import asyncio\n"
        "from rl_trainer.verl.agents.terminal.jail import Jail\n"
        "async def main():\n"
        "    jail = Jail(workdir='/app', memory_mb=64, storage_mb=1, processes=16)\n"
        "    await jail.open()\n"
        "    await jail.run('sleep 7006', keep=10, seconds=None)\n"
        "asyncio.run(main())"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as trainer:
        while not running("7006"):
            assert trainer.poll() is None
            time.sleep(0.05)
        descendants = psutil.Process(trainer.pid).children(recursive=True)
        trainer.kill()
    _, alive = psutil.wait_procs(descendants, timeout=5)
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []


def test_a_task_that_needs_more_than_the_provider_has_is_not_started(tmp_path):
    folder = write_task(tmp_path / "task", files={"environment/Dockerfile": "FROM python:3.12\n"})
    with pytest.raises(ValueError, match="needs an image of its own"):
        terminal.Sandbox(folder, terminal.TerminalSettings())
