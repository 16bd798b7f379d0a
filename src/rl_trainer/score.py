"""`python -m rl_trainer.score OUTPUT`: calls a reward function as a trainer would, for `recipe try`."""

import asyncio
import importlib
import inspect
import json
import pickle
import sys
import traceback
from pathlib import Path
from typing import Any

from rl_trainer import rewards


def score(request: dict[str, Any], row: dict[str, Any], response: str) -> dict[str, Any]:
    try:
        function = getattr(importlib.import_module(request["module"]), request["function"])
        result = rewards.call(function, row, response, request["kwargs"])
        result = asyncio.run(result) if inspect.iscoroutine(result) else result
        rewards.require_finite(result, row)
        fields = dict(result) if isinstance(result, dict) else {"score": result}
        reward = fields.pop("score")
        details = json.loads(json.dumps(fields, default=str), parse_constant=str)
        return {"reward": float(reward), "details": details}
    except (Exception, SystemExit) as error:
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_task_file(frame.filename)]
        return {
            "error": f"{type(error).__name__}: {error}",
            "import": isinstance(error, ModuleNotFoundError),
            "file": Path(own[-1].filename).name if own else None,
            "line": own[-1].lineno if own else None,
        }


def _is_task_file(file: str) -> bool:
    return Path(file).parent == Path(__file__).parents[1]


def main(output: Path) -> None:
    request = pickle.load(sys.stdin.buffer)
    results = [
        [{"response": text, **score(request, call["row"], text)} for text in call["responses"]]
        for call in request["calls"]
    ]
    output.write_text(json.dumps(results), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
