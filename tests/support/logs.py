"""Console logs in the shapes that verl, Ray and Python give them, written for the tests."""

RUNNER = "\x1b[36m(TaskRunner pid=101)\x1b[0m "
WORKER = "\x1b[36m(WorkerDict pid=202, ip=192.0.2.7)\x1b[0m "
ECHO = [
    "\x1b[33m(raylet)\x1b[0m A worker died or was killed while executing a task.",
    "Traceback (most recent call last):",
    '  File "/x/verl/trainer/main_ppo.py", line 9, in main',
    "ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing this task.",
]


def step(number, reward=0.5, low=0.0, high=1.0, **changes):
    """A step's line. In `changes`, a double underscore stands for a slash and None leaves a figure out."""
    figures = {
        "actor/pg_loss": 0.01,
        "actor/grad_norm": 0.7,
        "critic/score/mean": reward,
        "critic/score/max": high,
        "critic/score/min": low,
        "critic/rewards/mean": -7.0,
        "timing_s/step": 2.0,
    } | {name.replace("__", "/"): value for name, value in changes.items()}
    shown = [f"{name}:{value}" for name, value in figures.items() if value is not None]
    return RUNNER + " - ".join([f"step:{number}", *shown])


def steps(last, first=1, **figures):
    return [step(number, **figures) for number in range(first, last + 1)]


def traceback(error, *functions, speaker="", file="/x/verl/trainer/ppo/ray_trainer.py"):
    lines = ["Traceback (most recent call last):"]
    for function in functions or ["fit"]:
        lines += [f'  File "{file}", line 12, in {function}', "    result = work()"]
    return [speaker + line for line in [*lines, error]]


def write(path, *parts):
    lines = [line for part in parts for line in ([part] if isinstance(part, str) else part)]
    path.write_text("".join(f"{line}\n" for line in lines))
    return path
