"""One layer of an image: runs `uv pip ARGUMENTS` on /opt/venv, and compiles the bytecode of what is new.

It fetches its tools and removes them again, so that no layer holds them.
"""

import compileall
import importlib.util
import os
import py_compile
import subprocess
import sys
import sysconfig
import warnings
from pathlib import Path

ENVIRONMENT = Path("/opt/venv")
BUILD = Path("/tmp/build")
TOOLS = "build-tools.txt"


def run(*command: str | Path) -> None:
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": "1", "HOME": str(BUILD)}
    if status := subprocess.run(command, cwd=Path(__file__).parent, env=variables).returncode:
        sys.exit(status)


def install(subcommand: str, *arguments: str) -> None:
    index, wheels_only = os.environ["INDEX_URL"], ("--only-binary", ":all:")
    if not ENVIRONMENT.exists():
        run(sys.executable, "-m", "venv", "--without-pip", ENVIRONMENT)
    run(sys.executable, "-m", "venv", BUILD)
    pip = ["--quiet", "--disable-pip-version-check", "--no-compile", "--index-url", index, *wheels_only]
    run(BUILD / "bin/pip", "install", *pip, "--require-hashes", "-r", TOOLS)
    uv = ["--no-cache", "--default-index", index, "--build-constraints", TOOLS, *wheels_only]
    run(BUILD / "bin/uv", "pip", subcommand, "--python", ENVIRONMENT, *uv, *arguments)
    run("rm", "-rf", BUILD, *BUILD.parent.glob("*.lock"))


def compile_new(folder: Path) -> None:
    """The image's user cannot write bytecode, and without it every worker would compile its imports anew.

    One process compiles it, keyed by hash, because timestamps and the order of parallel work differ between
    builds. compileall alone would write such bytecode again, and so copy the lower layers' into this one.
    """
    for source in sorted(folder.rglob("*.py")):
        if source.is_file() and not is_compiled(source):
            mode = py_compile.PycInvalidationMode.CHECKED_HASH
            compileall.compile_file(source, force=True, quiet=2, invalidation_mode=mode)


def is_compiled(source: Path) -> bool:
    bytecode = Path(importlib.util.cache_from_source(str(source)))
    return bytecode.exists() and bytecode.read_bytes()[8:16] == importlib.util.source_hash(
        source.read_bytes()
    )


if __name__ == "__main__":
    install(*sys.argv[1:])
    warnings.simplefilter("ignore")
    compile_new(Path(sysconfig.get_path("stdlib")))
    compile_new(ENVIRONMENT / "lib")
