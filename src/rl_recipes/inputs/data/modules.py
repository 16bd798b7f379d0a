"""What a user's reward file imports and defines, read without running it."""

import ast
from collections.abc import Iterator
from inspect import Parameter, Signature
from pathlib import Path

from rl_recipes.base.documents import short
from rl_recipes.base.problems import refusal

_ANYTHING = Signature([Parameter("anything", Parameter.VAR_KEYWORD)])


def parse(source: Path) -> ast.Module:
    try:
        return ast.parse(source.read_bytes(), source)
    except SyntaxError as error:
        raise refusal(
            "reward", f"{error.msg}.", "Mend the code.", f"{short(source)}:{error.lineno}"
        ) from None


def imported(file: Path) -> dict[str, Path]:
    """Find the user's modules and packages that a file imports, at any depth, from beside it or here."""
    found: dict[str, Path] = {}
    waiting = [file]
    for source in waiting:
        nodes = list(ast.walk(parse(source)))
        names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
        for name in dict.fromkeys(name.partition(".")[0] for name in names):
            for home in dict.fromkeys([source.parent, Path.cwd()]):
                if (module := home / f"{name}.py").is_file() and module.name not in found:
                    found[module.name] = module
                    waiting.append(module)
                elif (home / name).is_dir() and any((home / name).glob("*.py")):
                    found.setdefault(name, home / name)
    return found


def carried(file: Path) -> dict[str, Path]:
    """Find the user's modules that a file imports. A run carries these, and no package."""
    return {name: path for name, path in imported(file).items() if path.is_file()}


def signature(file: Path, name: str) -> Signature | None:
    """Return the signature of the function `name`, or one that takes anything if only a run would tell.

    Return None if nothing in the file could define that name.
    """
    tree = parse(file)
    for node in reversed(tree.body):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == name:
            return _ANYTHING if node.decorator_list else Signature(list(_parameters(node.args)))
    mentions = {getattr(node, field, None) for node in ast.walk(tree) for field in ("id", "name", "asname")}
    return _ANYTHING if mentions & {name, "*"} else None


def _parameters(written: ast.arguments) -> Iterator[Parameter]:
    positional = [*written.posonlyargs, *written.args]
    for index, each in enumerate(positional):
        kind = Parameter.POSITIONAL_OR_KEYWORD if each in written.args else Parameter.POSITIONAL_ONLY
        has_default = index >= len(positional) - len(written.defaults)
        yield Parameter(each.arg, kind, default=None if has_default else Parameter.empty)
    for each, default in zip(written.kwonlyargs, written.kw_defaults, strict=True):
        yield Parameter(each.arg, Parameter.KEYWORD_ONLY, default=None if default else Parameter.empty)
    if written.kwarg:
        yield Parameter(written.kwarg.arg, Parameter.VAR_KEYWORD)
