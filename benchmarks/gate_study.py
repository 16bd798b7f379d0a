"""Whether the throughput gate is quiet on unchanged code, and catches a slowdown that is put into it.

Usage: hatch run python benchmarks/gate_study.py [options of `recipe bench`]

Each trial is a whole `recipe bench` of the CPU rollout, in a history of its own that starts empty. The slowed
trials run a copy of the source in which `generate` takes 30% longer.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

BENCH = ["bench", "verl-gsm8k-ppo", "--target", "cpu", "--only", "rollout", "--json"]
UNCHANGED, SLOWED = 10, 1
SOURCE = Path(__file__).resolve().parents[1] / "src"
SLOWDOWN = """

import time as _time

_generate = generate


def generate(model, requests):
    started = _time.thread_time()
    completions = _generate(model, requests)
    end = started + 1.3 * (_time.thread_time() - started)
    while _time.thread_time() < end:
        pass
    return completions
"""


def trial(name: str, source: Path, results: Path) -> str:
    command = [sys.executable, "-m", "rl_recipes", *BENCH, *sys.argv[1:], "--results", str(results)]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(source)}, capture_output=True, text=True
    )
    found = json.loads(done.stdout or "{}").get("results")
    if not found or found[0]["failure"]:
        sys.exit(done.stderr)
    result = found[0]
    changes = {each["figure"]: each["value"] / each["baseline"] - 1 for each in result["changes"]}
    print(
        f"{name:<10} {result['state']:<10} {result['figures']['tokens_per_s']:6.1f} tokens/s,",
        f"ratio {result['figures']['relative']:6.2f} ({changes.get('relative', 0):+.1%}),",
        f"memory {changes.get('device_gib', 0):+.1%},",
        f"{len(result['rounds']['steady'])} rounds;{result['method'].rpartition(';')[2]}",
        flush=True,
    )
    return result["state"]


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        results, slowed = Path(name, "results"), Path(name, "src")
        shutil.copytree(SOURCE, slowed)
        for folder in ("recipes", "images", "benchmarks"):
            Path(name, folder).symlink_to(SOURCE.parent / folder)
        with (slowed / "rl_trainer/verl/cpu/generate.py").open("a") as file:
            file.write(SLOWDOWN)
        trial("baseline", SOURCE, results)
        alarms = sum(trial("unchanged", SOURCE, results) != "ok" for _ in range(UNCHANGED))
        caught = sum(trial("slowed", slowed, results) == "regressed" for _ in range(SLOWED))
    print(f"{alarms} alarms in {UNCHANGED} unchanged runs; {caught} of {SLOWED} slowed runs caught.")
    return int(alarms > 0 or caught < SLOWED)


if __name__ == "__main__":
    sys.exit(main())
