"""`real_step.py REQUEST.json`: take verl's real step on the CPU, and print each phase's peak tensor bytes."""

import json
import sys
import tempfile
from pathlib import Path

from transformers import AutoModelForCausalLM

from rl_trainer.verl.memory import measure, step, trace

request = json.loads(Path(sys.argv[1]).read_text())
with tempfile.TemporaryDirectory() as folder:
    model_config = trace.write_model_config(request["model"], folder)
    AutoModelForCausalLM.from_config(model_config).bfloat16().save_pretrained(folder)  # As on the hub.
    measure.join_group()
    peaks = measure.peaks(step.load_config(request["overrides"], folder))
print(json.dumps({name: peak.tensors for name, peak in peaks.items()}))
