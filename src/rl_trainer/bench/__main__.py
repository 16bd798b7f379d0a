"""Serves an engine to `recipe bench`, in lines of JSON over the socket that is standard input."""

import importlib
import json
import os
import socket
from typing import Any

from rl_trainer.bench import BaseEngine, Batch, clock


def handle_call(engine: BaseEngine, call: str) -> Any:
    if call == "generate":
        return [[int(token) for token in response] for response in engine.generate()]
    if call == "count":  # A GPU's batch would take long enough to send to distort the time.
        return sum(map(len, engine.generate()))
    if call == "peak_bytes":
        return engine.peak_bytes()
    with engine.on_one_thread():
        engine.reference()  # Its first call allocates and compiles.
        return clock.beside_reference(engine.generate, engine.reference, interrupt=engine.is_synchronous)


def main() -> None:
    with socket.socket(fileno=os.dup(0)) as host, host.makefile("rw", encoding="utf-8") as channel:
        request = json.loads(channel.readline())
        module = importlib.import_module(f"{__package__}.{request['engine']}")
        engine = module.Engine(Batch(**request["batch"]), request["options"])
        print(json.dumps("ready"), file=channel, flush=True)
        while line := channel.readline():
            print(json.dumps(handle_call(engine, json.loads(line))), file=channel, flush=True)


if __name__ == "__main__":
    main()
