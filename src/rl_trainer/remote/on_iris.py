"""`python -m rl_trainer.remote.on_iris OUTPUT JOB`: each task of an Iris job is one node."""

import os
import sys
from pathlib import Path

from rl_trainer.remote import node


def main(output: str, job: str) -> int:
    # Iris mounts secrets as files, and trainers and storage clients look in the environment.
    if folder := os.environ.get("RIGGING_SECRETS_DIR"):
        files = (path for path in Path(folder).glob("[!.]*") if path.is_file())
        os.environ.update({path.name: path.read_text() for path in files})
    index = os.environ["IRIS_TASK_ID"].rpartition("/")[2].partition(":")[0]  # As in /user/job/0:attempt.
    return node.run(output, job, int(index), os.environ["IRIS_ADVERTISE_HOST"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
