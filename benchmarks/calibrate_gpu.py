"""Traced against measured memory, on a real GPU. Needs only torch and transformers, and downloads nothing.

    python benchmarks/calibrate_gpu.py [--output FILE] [--cpu]

Each case is a training step on random weights, run once on the fake GPU of `recipe memory --exact` and once
on the real one. That tests the trace's count of tensors, and measures what the allowances in
rl_recipes/frameworks/verl/memory/gpu.py stand for: the context, and what the allocator holds beyond tensors.
With `--cpu`, one small case runs in float32 on the processor, which shows that the script works.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))
GIB = 2**30
TIME_LIMIT_S = 7 * 60
_SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
)


class Case(NamedTuple):
    family: str
    sizes: tuple[int, ...]
    vocabulary: int
    rows: int
    length: int
    checkpointing: bool


SMALL, MEDIUM = (24, 896, 4864, 14, 2), (28, 1536, 8960, 12, 2)
CASES = {
    "small, on the CPU": Case("qwen2", (2, 256, 1024, 4, 2), 4096, 2, 256, False),
    "Qwen2.5-0.5B, 2 × 1024": Case("qwen2", SMALL, 151936, 2, 1024, True),
    "Qwen2.5-0.5B, 2 × 1024, no checkpointing": Case("qwen2", SMALL, 151936, 2, 1024, False),
    "Qwen2.5-0.5B, 16 × 1024": Case("qwen2", SMALL, 151936, 16, 1024, True),
    "Qwen2.5-1.5B, 8 × 1024": Case("qwen2", MEDIUM, 151936, 8, 1024, True),
    "Qwen3-0.6B, 2 × 4096, no checkpointing": Case("qwen3", (28, 1024, 3072, 16, 8), 151936, 2, 4096, False),
    "Llama-3.2-1B, 4 × 2048": Case("llama", (16, 2048, 8192, 32, 8), 128256, 4, 2048, True),
}


def train(case, device, *, mixed):
    """Two steps of two micro-batches, so that the peak comes with optimizer state and gradients present."""
    sizes = dict(zip(_SIZES, case.sizes, strict=True))
    config = transformers.AutoConfig.for_model(
        case.family, vocab_size=case.vocabulary, tie_word_embeddings=True, **sizes
    )
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config).train()
    if case.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, foreach=True)
    tokens = torch.ones(case.rows, case.length, dtype=torch.int64, device=device)
    for _ in range(2):
        for _ in range(2):
            with torch.autocast(device, torch.bfloat16, enabled=mixed):
                loss = (
                    -model(tokens, use_cache=False)
                    .logits.log_softmax(-1)
                    .gather(-1, tokens[..., None])
                    .mean()
                )
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def traced(case, on_cpu):
    from rl_trainer.verl.memory import driver
    from rl_trainer.verl.memory.fake_cuda import FakeCuda
    from rl_trainer.verl.memory.ledger import Ledger

    ledger = Ledger()
    driver.install((9, 0), ledger.resize)
    with FakeCuda(ledger, lambda _layout: "tensors"), ledger.phase("step"):
        train(case, "cuda", mixed=not on_cpu)
    return {"traced_gib": ledger.phases["step"]["tensors"] / GIB}


def measured(case, on_cpu):
    if on_cpu:
        with torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
        ) as run:
            train(case, "cpu", mixed=False)
        events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
        changes = torch.tensor(
            [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
        )
        return {"device": "cpu", "allocated_gib": changes.cumsum(0).max().item() / GIB}
    try:
        train(case, "cuda", mixed=True)
    except torch.OutOfMemoryError:
        return {"device": torch.cuda.get_device_name(), "out_of_memory": True}
    free, total = torch.cuda.mem_get_info()
    return {
        "device": torch.cuda.get_device_name(),
        "total_gib": total / GIB,
        "allocated_gib": torch.cuda.max_memory_allocated() / GIB,
        "reserved_gib": torch.cuda.max_memory_reserved() / GIB,
        "context_gib": (total - free - torch.cuda.memory_reserved()) / GIB,
    }


def compare(name, on_cpu, deadline):
    """Each side has its own process: the trace takes over `torch.cuda`, and a peak needs a new allocator."""
    variables = {
        "traced": {"CUDA_VISIBLE_DEVICES": ""},
        "measured": {"PYTORCH_ALLOC_CONF": "expandable_segments:True"},  # As verl trains.
    }
    command = [sys.executable, __file__, *["--cpu"] * on_cpu, "--one", name]
    sides = {
        side: subprocess.Popen([*command, side], env=os.environ | own, stdout=subprocess.PIPE, text=True)
        for side, own in variables.items()
    }
    result = {"case": name}
    for side, process in sides.items():
        try:
            output = process.communicate(timeout=max(1, deadline - time.monotonic()))[0]
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
        result |= {f"{side}_failed": True} if process.returncode else json.loads(output.splitlines()[-1])
    if "traced_gib" in result and "allocated_gib" in result:
        result["error"] = result["traced_gib"] / result["allocated_gib"] - 1
    return result


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--output", type=Path, default=Path("gpu-calibration.json"))
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        name, side = arguments.one
        print(json.dumps({"traced": traced, "measured": measured}[side](CASES[name], arguments.cpu)))
        return 0
    if not arguments.cpu and not torch.cuda.is_available():
        parser.error("torch finds no GPU. Pass --cpu to try the script without one.")
    deadline, results = time.monotonic() + TIME_LIMIT_S, []
    for name in list(CASES)[:1] if arguments.cpu else list(CASES)[1:]:
        if time.monotonic() < deadline:
            results.append(compare(name, arguments.cpu, deadline))
            print(json.dumps(results[-1], ensure_ascii=False), flush=True)
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    arguments.output.write_text(
        json.dumps({"format_version": 1, **versions, "cases": results}, indent=2) + "\n"
    )
    return int(any(key.endswith("_failed") for result in results for key in result))


if __name__ == "__main__":
    sys.exit(main())
