"""Reads and writes the files that this project stores. Each format is defined once, by a dataclass.

A file that people write (recipe.yaml, image.yaml, site.yaml) goes through `load` and `build`. `load` checks
it against the JSON Schema in this folder, which `python -m rl_recipes.tools.schemas` generates from the
dataclass. So every mistake is reported at once, and `recipe check` does not wait for pydantic's import.

A file that the runner writes goes through `read` and `write`, and pydantic checks it against the dataclass.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from rl_recipes.base import documents
from rl_recipes.base.documents import Document
from rl_recipes.base.problems import Problem, Refused, choose_from, refusal, show
from rl_trainer.metrics import write_atomically

FORMAT_VERSION = 1

T = TypeVar("T")
_ADAPTERS: dict[type, Any] = {}


class Constraint:
    """JSON Schema keywords for a type, as in `Annotated[int, Constraint(minimum=1)]`.

    A value that breaks them is refused with its field's docstring as the fix, or else with `description`.
    """

    def __init__(self, description: str | None = None, **keywords: Any) -> None:
        self.keywords = keywords | ({"description": description} if description else {})

    @classmethod
    def on_keys(cls, description: str, pattern: str) -> "Constraint":
        """Constrain the keys of a mapping."""
        return cls(propertyNames={"description": description, "pattern": pattern})

    def __get_pydantic_json_schema__(self, core_schema: Any, handler: Any) -> Any:
        schema = handler(core_schema)
        handler.resolve_ref_schema(schema).update(self.keywords)
        return schema


class NotInFile:
    """Marks a field that the runner fills in, and that a file may not set."""

    def __get_pydantic_json_schema__(self, core_schema: Any, handler: Any) -> Any:
        from pydantic_core import PydanticOmit

        raise PydanticOmit


class EmptyIsNone:
    """Marks a field that a JSON file gives as `{}` while it has no value."""

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core.core_schema import no_info_before_validator_function

        return no_info_before_validator_function(lambda value: value or None, handler(source))

    def __get_pydantic_json_schema__(self, core_schema: Any, handler: Any) -> Any:
        return {"anyOf": [handler(core_schema), {"const": {}}]}


Text = Annotated[str, Constraint(minLength=1)]
Count = Annotated[int, Constraint("Give a whole number of at least 1.", minimum=1)]
Commit = Annotated[str, Constraint("Give the hub commit, 40 hex digits.", pattern="^[0-9a-f]{40}$")]
Versioned = Annotated[str, Constraint(pattern="^[^@]+@v[1-9][0-9]*$")]
VARIABLE_NAMES = Constraint.on_keys("Write a variable's name, such as HF_TOKEN.", "^[A-Za-z_][A-Za-z0-9_]*$")


def schema_path(name: str) -> Path:
    return Path(__file__).with_name(f"{name}.schema.json")


def load(path: Path, name: str) -> Document:
    """Read a YAML file in the format called `name`, or refuse it with every mistake that it has."""
    from jsonschema import Draft202012Validator

    document = documents.load(path)
    require_version(document.tree, document.origin("format_version"))
    errors = Draft202012Validator(json.loads(schema_path(name).read_bytes())).iter_errors(document.tree)
    if problems := [problem for error in errors for problem in _explain(error, document)]:
        raise Refused(*dict.fromkeys(problems))
    return document


def build(kind: Callable[..., T], tree: Mapping[str, Any]) -> T:
    """Turn a valid tree into the dataclass `kind`, leaving out any key that `kind` has no field for."""
    hints = get_type_hints(kind)
    return kind(**{name: _build_field(hints[name], value) for name, value in tree.items() if name in hints})


def _build_field(hint: Any, value: Any) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType) and value is not None:
        return _build_field(arguments[0], value)
    if origin in (list, tuple):
        return origin(_build_field(arguments[0], item) for item in value)
    if origin is dict:
        return {name: _build_field(arguments[1], item) for name, item in value.items()}
    return build(hint, value) if isinstance(hint, type) and is_dataclass(hint) else value


def read(kind: type[T], path: Path, fix: str) -> T:
    """Read a JSON file into the dataclass `kind`. A file that does not match it is refused, with `fix`."""
    return parse(kind, read_json(path, fix), documents.short(path), fix)


def read_json(path: Path, fix: str) -> dict[str, Any]:
    """Read a JSON object from a file, or refuse the file with `fix`."""
    try:
        tree = json.loads(documents.decode(path.read_bytes(), path))
    except (OSError, ValueError) as error:
        raise refusal(documents.short(path), f"It cannot be read: {error}.", fix) from None
    if not isinstance(tree, dict):
        raise refusal(documents.short(path), "It is not a JSON object.", fix)
    require_version(tree, documents.short(path))
    return tree


def parse(kind: type[T], tree: Any, origin: str, fix: str) -> T:
    """Build the dataclass `kind` from JSON. A tree that does not match it is refused, with `fix`."""
    from pydantic import TypeAdapter, ValidationError

    if kind not in _ADAPTERS:
        _ADAPTERS[kind] = TypeAdapter(kind)
    try:
        return cast(T, _ADAPTERS[kind].validate_python(tree))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the top level"
        raise refusal(origin, f"It is not a valid {kind.__name__}: {place}: {first['msg']}.", fix) from None


def write(path: Path, tree: dict[str, Any]) -> None:
    """Write a JSON file with the format's version, in one step, creating its folder if need be."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, to_json(tree))


def to_json(tree: dict[str, Any]) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **tree}, indent=2) + "\n"


def require_version(tree: dict[str, Any], origin: str) -> None:
    """Refuse a file that a newer runner wrote."""
    version = tree.get("format_version", FORMAT_VERSION)
    if isinstance(version, int) and version > FORMAT_VERSION:
        message = f"The file has format {version}, and this runner reads up to {FORMAT_VERSION}."
        raise refusal("format_version", message, "Upgrade rl-recipes.", origin)


def _explain(error: Any, document: Document) -> list[Problem]:
    """Turn one of jsonschema's errors into problems, each with its key, its line and a fix."""

    def problem(path: list[Any], message: str, fix: str, value: str | None = None) -> Problem:
        key = ".".join(map(str, path))
        return Problem(key=key, message=message, fix=fix, origin=document.origin(key), value=value)

    path, known = list(error.absolute_path), error.schema.get("properties", {})
    if error.validator == "additionalProperties":
        unknown = [name for name in error.instance if name not in known]
        return [problem([*path, name], "There is no such key.", choose_from(name, known)) for name in unknown]
    if error.validator == "required":
        missing = [name for name in error.validator_value if name not in error.instance]
        return [
            problem([*path, name], "It is missing.", f"Add it. {known[name].get('description', '')}".strip())
            for name in missing
        ]
    fix = error.schema.get("description", "See docs/recipes.md for this file's keys.")
    return [problem(path, f"{error.message}.", fix, show(error.instance))]
