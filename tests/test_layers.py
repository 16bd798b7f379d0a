"""The rules of the host side's structure that import-linter's contracts do not cover."""

import ast
import graphlib
import subprocess
import sys

import grimp
import pytest

from rl_recipes import launchers
from support import ROOT

HOST = ROOT / "src/rl_recipes"


@pytest.mark.parametrize("package", ["rl_recipes", "rl_trainer"])
def test_no_modules_import_each_other_even_inside_a_function_or_for_types(package):
    graph = grimp.build_graph(package, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) - {module} for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 50


def test_the_runner_stays_small():
    assert sum(len(path.read_text().splitlines()) for path in (HOST / "runner").rglob("*.py")) <= 1200


def test_a_run_imports_none_of_the_tools():
    program = (
        "import contextlib, sys; from rl_recipes import cli\n"
        "with contextlib.suppress(SystemExit): cli.main(['verl-gsm8k-ppo', '--target', 'cpu', '--dry-run'])\n"
        "print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()[-1].split()
    assert "rl_recipes.runner.loop" in modules
    assert [name for name in modules if name.startswith("rl_recipes.tools")] == []


def test_status_of_a_bare_log_imports_no_launcher_check_or_validator(tmp_path):
    (log := tmp_path / "train.log").write_text("step:1 - critic/rewards/mean:0.5\n")
    command = [sys.executable, "-X", "importtime", "-m", "rl_recipes", "status", log]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "rl_recipes.runs.health" in imported
    assert not {"pydantic", "rl_recipes.checks", "rl_recipes.launchers"} & set(imported)


def test_no_code_outside_a_launchers_own_file_compares_or_lists_its_name():
    found, known = set(), set(launchers.names())
    # A framework's package lists the library Ray, which shares a launcher's name.
    for path in set(HOST.rglob("*.py")) - set(HOST.glob("frameworks/*/bench.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            parts = getattr(node, "comparators", None) or getattr(node, "elts", None) or ()
            names = {part.value for part in parts if isinstance(part, ast.Constant)}
            found |= {(path.name, name) for name in (names & known) - {path.stem}}
    assert found == set()
