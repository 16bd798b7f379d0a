"""The imports that scoring a response needs, through the user's own modules at any depth.

A function or class counts only if the code that runs names it. So what a task imports to prepare its rows,
which happens on the host, is left out.
"""

import ast
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from rl_recipes.base.documents import short
from rl_recipes.inputs.data import modules

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError"}
_ANY_ERROR = {"Exception", "BaseException"}
_ABOUT_THE_MACHINE = {"find_spec", "version_info", "platform"}


@dataclass(frozen=True)
class Import:
    name: str
    """Dotted. `from a import b` gives `a.b`, and a relative import begins with a dot."""
    origin: str


def needed(files: Mapping[str, Path], module: str, entry: str) -> list[Import]:
    """List what a call of `entry` in `module` imports from outside `files`, the modules a run carries."""
    tracer = _ImportTracer(files, entry)
    tracer.load(module)
    while reached := [each for each in tracer.waiting if each[0].name in tracer.used_names()]:
        for definition, file in reached:
            tracer.waiting.remove((definition, file))
            tracer.read(ast.iter_child_nodes(definition), file)
    return [each for each in tracer.imports if each.name.partition(".")[0] not in tracer.optional]


class _ImportTracer:
    def __init__(self, files: Mapping[str, Path], entry: str) -> None:
        self.files = files
        self.imports: list[Import] = []
        self.optional: set[str] = set()
        """Packages that the code tests for, and so can do without."""
        self.waiting: list[tuple[Definition, Path]] = []
        self._loaded: set[str] = set()
        self._names = {entry}
        self._attributes: set[tuple[str, str]] = set()
        self._aliases: set[tuple[str, str]] = set()

    def used_names(self) -> set[str]:
        own = self._loaded | {alias for alias, name in self._aliases if name in self._loaded}
        names = self._names | {attribute for owner, attribute in self._attributes if owner in own}
        return names | {name for alias, name in self._aliases if alias in names}

    def load(self, module: str) -> None:
        if module not in self._loaded:
            self._loaded.add(module)
            file = self.files[f"{module}.py"]
            body = modules.parse(file).body
            self.waiting += [(node, file) for node in body if isinstance(node, Definition)]
            self.read([node for node in body if not isinstance(node, Definition)], file)

    def read(self, nodes: Iterable[ast.AST], file: Path) -> None:
        pending = list(nodes)[::-1]
        while pending:
            node = pending.pop()
            self._record(node, file)
            pending += self._parts_that_must_work(node)[::-1]

    def _record(self, node: ast.AST, file: Path) -> None:
        match node:
            case ast.Name(id=name, ctx=ast.Load()):
                self._names.add(name)
            case ast.Attribute(value=ast.Name(id=owner), attr=attribute):
                self._attributes.add((owner, attribute))
            case ast.alias(name=name, asname=str(alias)):
                self._aliases.add((alias, name))
        for name in _imported(node):
            if f"{(top := name.partition('.')[0])}.py" in self.files:
                self.load(top)
            else:
                self.imports.append(Import(name, f"{short(file)}:{getattr(node, 'lineno', 1)}"))

    def _parts_that_must_work(self, node: ast.AST) -> list[ast.AST]:
        match node:
            case ast.Try() if any(map(_copes_without_a_package, node.handlers)):
                self._make_optional(node.body)
                return [*node.finalbody]
            case ast.With() if any(_suppresses_a_missing_package(item.context_expr) for item in node.items):
                self._make_optional(node.body)
                return []
            case ast.If(test=ast.UnaryOp(op=ast.Not(), operand=test)) if _is_false_in_a_run(test):
                return [*node.body]
            case ast.If() if _is_false_in_a_run(node.test):
                return [*node.orelse]
            case ast.Call(args=[ast.Constant(value=str(name)), *_]) if "find_spec" in _identifiers(node.func):
                self.optional.add(name.partition(".")[0])
            case ast.If() if _identifiers(node.test) & _ABOUT_THE_MACHINE:
                return [node.test]
        return list(ast.iter_child_nodes(node))

    def _make_optional(self, body: list[ast.stmt]) -> None:
        nodes = (node for statement in body for node in ast.walk(statement))
        self.optional |= {name.partition(".")[0] for node in nodes for name in _imported(node)}


def _imported(node: ast.AST) -> list[str]:
    match node:
        case ast.Import():
            return [alias.name for alias in node.names]
        case ast.ImportFrom():
            package = "." * node.level + (f"{node.module}." if node.module else "")
            return [f"{package}{alias.name}".removesuffix(".*") for alias in node.names]
        case ast.Call(args=[ast.Constant(value=str(name))]) if name:
            return [name] if _identifiers(node.func) & {"import_module", "__import__"} else []
    return []


def _copes_without_a_package(handler: ast.ExceptHandler) -> bool:
    """Say whether a handler makes an import optional. One that raises or gives a fixed score does not."""
    caught, last = _identifiers(handler.type) if handler.type else _ANY_ERROR, handler.body[-1]
    if isinstance(last, ast.Raise):
        return False
    gives_up = isinstance(last, ast.Return) and last.value is not None and _is_a_fixed_score(last.value)
    return bool(caught & _IMPORT_ERRORS or (caught & _ANY_ERROR and not gives_up))


def _is_a_fixed_score(value: ast.expr) -> bool:
    try:
        return type(ast.literal_eval(value)) in (int, float, dict)
    except (ValueError, TypeError):
        return False


def _suppresses_a_missing_package(manager: ast.expr) -> bool:
    return "suppress" in _identifiers(manager) and bool(_identifiers(manager) & (_IMPORT_ERRORS | _ANY_ERROR))


def _is_false_in_a_run(test: ast.expr) -> bool:
    match test:
        case ast.Name(id="TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING"):
            return True
        case ast.Compare(left=ast.Name(id="__name__"), ops=[ast.Eq()]):
            return "__main__" in ast.unparse(test)
    return False


def _identifiers(node: ast.AST) -> set[str]:
    names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
    return names | {each.attr for each in ast.walk(node) if isinstance(each, ast.Attribute)}
