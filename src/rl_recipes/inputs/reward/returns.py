"""What a reward function can return, as far as its source tells."""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from rl_recipes.base.problems import Refused
from rl_recipes.inputs.data import modules

Function = ast.FunctionDef | ast.AsyncFunctionDef

_GIVE_NUMBERS = {"abs", "bool", "float", "int", "len", "round"}
_MAX_DEPTH = 8


@dataclass(frozen=True)
class Returns:
    """Everything that any of a function's `return` statements can give."""

    number: bool = False
    keys: frozenset[str] = frozenset()

    def __or__(self, other: "Returns") -> "Returns":
        return Returns(self.number or other.number, self.keys | other.keys)


class _UnknownWithoutRunning(Exception):
    pass


def of(file: Path, function: str, beside: Mapping[str, Path]) -> Returns | None:
    """Return what a reward can return, or None if only a run would tell. `beside` has the user's modules."""
    try:
        return _returns_of(file, function, beside, 0)
    except (_UnknownWithoutRunning, Refused, OSError):
        return None


def _returns_of(file: Path, name: str, beside: Mapping[str, Path], depth: int) -> Returns:
    tree = modules.parse(file)
    if depth > _MAX_DEPTH or len(bindings := _bindings(tree, name)) != 1:
        raise _UnknownWithoutRunning
    for node in tree.body:
        if isinstance(node, Function) and node in bindings and not node.decorator_list:
            return _FunctionBody(node, file, beside).returns(depth + 1)
        if isinstance(node, ast.ImportFrom) and (other := beside.get(f"{node.module}.py")):
            for alias in set(node.names) & set(bindings):
                return _returns_of(other, alias.name, beside, depth + 1)
    raise _UnknownWithoutRunning


@dataclass(frozen=True)
class _FunctionBody:
    function: Function
    file: Path
    beside: Mapping[str, Path]

    def returns(self, depth: int) -> Returns:
        values = [node.value for node in _own_nodes(self.function) if isinstance(node, ast.Return)]
        return self._any_of(values, depth)

    def _any_of(self, values: list[ast.expr | None], depth: int) -> Returns:
        if not values or depth > _MAX_DEPTH:
            raise _UnknownWithoutRunning
        found = Returns()
        for value in values:
            found |= self._value(value, depth)
        return found

    def _value(self, value: ast.expr | None, depth: int) -> Returns:
        match value:
            case ast.Constant(value=int() | float()) | ast.Compare() | ast.UnaryOp():
                return Returns(number=True)
            case ast.BinOp(op=operator) if not isinstance(operator, ast.BitOr):
                return Returns(number=True)
            case ast.IfExp():
                return self._any_of([value.body, value.orelse], depth)
            case ast.Dict():
                return Returns(keys=frozenset(map(_literal_key, value.keys)))
            case ast.Call(func=ast.Name(id="dict"), args=[]) if all(each.arg for each in value.keywords):
                return Returns(keys=frozenset(str(each.arg) for each in value.keywords))
            case ast.Call(func=ast.Name(id=name)) if name in _GIVE_NUMBERS:
                return Returns(number=True)
            case ast.Call(func=ast.Name(id=name)) if not _bindings(self.function, name):
                return _returns_of(self.file, name, self.beside, depth + 1)
            case ast.Name(id=name):
                return self._variable(name, depth + 1)
        raise _UnknownWithoutRunning

    def _variable(self, name: str, depth: int) -> Returns:
        """Return what a variable can hold. A dict is known only if nothing but `name["key"]` touches it."""
        values: list[ast.expr | None] = []
        keys: list[ast.expr] = []
        understood: list[ast.AST] = []
        for node in ast.walk(self.function):
            match node:
                case ast.Assign(targets=[ast.Name() as target]) | ast.AnnAssign(target=ast.Name() as target):
                    values += [node.value] if target.id == name else []
                case ast.AugAssign(target=ast.Name() as target) if not isinstance(node.op, ast.BitOr):
                    pass
                case ast.Subscript(value=ast.Name() as target):
                    keys += [node.slice] if target.id == name and isinstance(node.ctx, ast.Store) else []
                case ast.Return(value=ast.Name() as target):
                    pass
                case _:
                    continue
            understood.append(target)
        found = self._any_of(values, depth)
        uses = [node for node in ast.walk(self.function) if isinstance(node, ast.Name) and node.id == name]
        is_only_a_number = found == Returns(number=True)
        if any(
            node not in understood for node in _bindings(self.function, name) + uses * (not is_only_a_number)
        ):
            raise _UnknownWithoutRunning
        return found | Returns(keys=frozenset(map(_literal_key, keys)))


def _literal_key(key: ast.expr | None) -> str:
    if isinstance(key, ast.Constant) and isinstance(key.value, str):
        return key.value
    raise _UnknownWithoutRunning


def _bindings(scope: ast.Module | Function, name: str) -> list[ast.AST]:
    """List the nodes that give `name` a value in this scope. An import of * might."""
    found: list[ast.AST] = []
    for node in _own_nodes(scope):
        match node:
            case ast.Name(id=bound, ctx=ast.Store()) | ast.arg(arg=bound):
                pass
            case ast.FunctionDef(name=bound) | ast.AsyncFunctionDef(name=bound) | ast.ClassDef(name=bound):
                pass
            case ast.alias():
                bound = node.asname or node.name
            case _:
                continue
        found += [node] if bound in (name, "*") else []
    return found


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """Yield a scope's nodes, without the insides of the functions and classes that it defines."""
    pending = list(ast.iter_child_nodes(scope))
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, Function | ast.ClassDef | ast.Lambda):
            pending += ast.iter_child_nodes(node)
