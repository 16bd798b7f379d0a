"""`python -m rl_trainer.verl.memory REQUEST.json RESULT.json`."""

import json
import sys
from pathlib import Path

from rl_trainer.verl.memory.trace import trace

request, result = map(Path, sys.argv[1:])
result.write_text(json.dumps(trace(json.loads(request.read_bytes())["request"])))
