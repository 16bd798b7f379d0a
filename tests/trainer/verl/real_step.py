"""`real_step.py REQUEST.json`: take verl's real step on the CPU, and print each phase's peak tensor bytes.

torch's own kernels run, and its profiler does the counting, so this shares only the batch with the trace.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function
from transformers import AutoModelForCausalLM

from rl_trainer.verl.cpu import kernels
from rl_trainer.verl.memory import step, trace

kernels.use_onednn = lambda model: model  # It copies a transposed matrix, which a GPU reads in place.
request = json.loads(Path(sys.argv[1]).read_text())
with tempfile.TemporaryDirectory() as folder:
    model_config = trace.write_model_config(request["model"], folder)
    AutoModelForCausalLM.from_config(model_config).bfloat16().save_pretrained(folder)  # As on the hub.
    torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=0, world_size=1)
    config = step.load_config(request["overrides"], folder)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        workers = step.Workers.start(config)
        for name, work in workers.passes():
            if name.endswith("update"):
                work()  # The first step allocates the optimizer's state.
        for name, work in workers.passes():
            with record_function(f"phase {name}"):
                work()

events = profiler.profiler.kineto_results.events()
phases = [event for event in events if event.name().startswith("phase ")]
held, peaks = 0, {}
for event in sorted((each for each in events if each.name() == "[memory]"), key=lambda each: each.start_ns()):
    held += event.nbytes()
    for phase in phases:
        if phase.start_ns() <= event.start_ns() <= phase.end_ns():
            name = phase.name().removeprefix("phase ")
            peaks[name] = max(peaks.get(name, 0), held)
print(json.dumps(peaks))
