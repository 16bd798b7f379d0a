"""Lays NVIDIA's wheels out as a CUDA toolkit, for libraries that compile kernels at run time.

The wheels hold nvcc, the headers and the libraries. FlashInfer also expects a `lib64` with unversioned names,
and a `libcuda.so` to link against. A build runs this file as a script, so it imports nothing of ours.
"""

import os
import sys
from pathlib import Path

FOLDER = "cuda"
"""Within an environment."""


def create(environment: Path) -> None:
    """Make the toolkit, if the environment has nvcc. Relative links let it be mounted elsewhere."""
    compilers = sorted(environment.glob("lib/python*/site-packages/nvidia/cu[0-9]*/bin/nvcc"))
    if not compilers:
        return
    wheels, home = compilers[-1].parents[1], environment / FOLDER
    (home / "lib64/stubs").mkdir(parents=True)
    links = {home / name: wheels / name for name in ("bin", "include", "nvvm")}
    for library in sorted((wheels / "lib").iterdir()):
        links[home / "lib64" / library.name] = library
        if ".so." in library.name:
            links[home / "lib64" / f"{library.name.partition('.so.')[0]}.so"] = library
    for link, target in links.items():
        link.symlink_to(os.path.relpath(target, link.parent))
    # No wheel has the driver's stub, and only the versioned name of the driver is on every machine. This is a
    # linker script, which turns -lcuda into that name.
    (home / "lib64/stubs/libcuda.so").write_text("INPUT(-l:libcuda.so.1)\n")


if __name__ == "__main__":
    create(Path(sys.argv[1]))
