"""A real S3 server (MinIO), in a network namespace that the commands under test join."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
from dataclasses import dataclass

from support import real
from support.stand_in import wait_for

PORT = 9000


@dataclass
class Server:
    process: subprocess.Popen
    variables: dict

    def beside(self, *command):
        as_root = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
        return ["nsenter", f"--target={self.process.pid}", "--net", *as_root, *map(str, command)]

    def run(self, *command, **options):
        variables = os.environ | self.variables | options.pop("env", {})
        return subprocess.run(self.beside(*command), env=variables, capture_output=True, text=True, **options)

    def evaluate(self, expression):
        """What an expression on the s3fs file system `fs` prints."""
        return self.run(
            sys.executable, "-c", f"import s3fs; fs = s3fs.S3FileSystem(); print({expression})"
        ).stdout


@contextlib.contextmanager
def serve(folder, bucket):
    assert shutil.which("minio"), "minio is not on PATH; ci/setup installs it"
    user, password = "tests", secrets.token_hex(12)
    variables = {
        "AWS_ACCESS_KEY_ID": user,
        "AWS_SECRET_ACCESS_KEY": password,
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{PORT}",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    own = {
        "MINIO_ROOT_USER": user,
        "MINIO_ROOT_PASSWORD": password,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    (folder / "data" / bucket).mkdir(parents=True)
    options = ["--address", f"127.0.0.1:{PORT}", "--certs-dir", folder / "certs"]
    with (folder / "log").open("w") as log:
        command = real.offline("minio", "server", *options, folder / "data")
        process = subprocess.Popen(command, env=os.environ | own, stdout=log, stderr=log)
    server = Server(process, variables)
    try:
        wait_for(lambda: "API:" in (folder / "log").read_text())
        wait_for(lambda: "True" in server.evaluate(f"fs.exists({bucket!r})"))
        yield server
    finally:
        process.kill()
        process.wait()
