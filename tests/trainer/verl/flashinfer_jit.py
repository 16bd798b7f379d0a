"""Has FlashInfer compile and link modules for a B200, as on first use, and prints what came of each.

It runs in verl-cuda with no GPU. Name the modules as arguments: page, attention or both.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


with tempfile.TemporaryDirectory() as scratch:
    # The linker needs a driver. This one has the name, and one function, by which a module comes to need it.
    driver = Path(scratch, "driver.c")
    driver.write_text("int cuGetErrorString(void) { return 1; }")
    output("gcc", "-shared", "-Wl,-soname,libcuda.so.1", driver, "-o", driver.with_name("libcuda.so.1"))
    os.environ |= {
        "FLASHINFER_CUDA_ARCH_LIST": "10.0a",
        "FLASHINFER_NO_DOWNLOAD": "1",
        "FLASHINFER_WORKSPACE_BASE": scratch,
        "LIBRARY_PATH": scratch,
        "MAX_JOBS": "1",
    }
    from flashinfer.jit import cpp_ext, gen_trtllm_gen_fmha_module, moe_utils, page

    modules = {"page": page.gen_page_module, "attention": gen_trtllm_gen_fmha_module}
    moe_utils.gen_moe_utils_module()  # It takes too long to compile, but this much writes into the package.

    found = {"cuda_home": cpp_ext.get_cuda_path(), "nvcc": str(cpp_ext.get_cuda_version())}
    for name in sys.argv[1:]:
        module = modules[name]()
        module.build(verbose=False)
        found[name] = {
            "sm_100a": "code=sm_100a" in module.ninja_path.read_text(),
            "needs": [
                line.split()[1]
                for line in output("objdump", "-p", module.jit_library_path).splitlines()
                if "NEEDED" in line and "libcu" in line
            ],
        }
print(json.dumps(found))
