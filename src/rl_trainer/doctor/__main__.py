"""`python -m rl_trainer.doctor`, in a run's folder and in the place of its trainer."""

import importlib
import json
from dataclasses import asdict
from pathlib import Path

from rl_trainer.doctor import LOG_PREFIX, REQUEST

request = json.loads(Path(REQUEST).read_bytes())
for check in importlib.import_module(f"rl_trainer.{request['framework']}.doctor.main").examine(request):
    print(f"\n{LOG_PREFIX}{json.dumps(asdict(check))}", flush=True)
