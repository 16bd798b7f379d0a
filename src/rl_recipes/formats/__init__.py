"""The JSON Schemas of this project's own files, and the check of a file against one."""

import functools
import json
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar, cast

from rl_recipes.base import documents
from rl_recipes.base.documents import Document
from rl_recipes.base.problems import Problem, Refused, choose_from, refusal, show

FORMAT_VERSION = 1

T = TypeVar("T")


def load(path: Path, name: str) -> Document:
    """Read a YAML file, refusing it with all that the schema called `name` finds."""
    from jsonschema import Draft202012Validator

    document = documents.load(path)
    require_version(document.tree, document.origin("format_version"))
    schema = json.loads(resources.files(__name__).joinpath(f"{name}.schema.json").read_bytes())
    errors = Draft202012Validator(schema).iter_errors(document.tree)
    if problems := [problem for error in errors for problem in _explain(error, document)]:
        raise Refused(*dict.fromkeys(problems))
    return document


def read_json(path: Path, fix: str) -> dict[str, Any]:
    """Read one of the JSON files that the runner writes."""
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
    from pydantic import ValidationError

    try:
        return cast(T, _adapter(kind).validate_python(tree))
    except ValidationError as error:
        first = error.errors()[0]
        message = f"It is not a valid {kind.__name__}: {'.'.join(map(str, first['loc']))}: {first['msg']}."
        raise refusal(origin, message, fix) from None


@functools.cache
def _adapter(kind: type) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def to_json(tree: dict[str, Any]) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **tree}, indent=2) + "\n"


def require_version(tree: dict[str, Any], origin: str) -> None:
    version = tree.get("format_version", FORMAT_VERSION)
    if isinstance(version, int) and version > FORMAT_VERSION:
        message = f"The file has format {version}, and this runner reads up to {FORMAT_VERSION}."
        raise refusal("format_version", message, "Upgrade rl-recipes.", origin)


def _explain(error: Any, document: Document) -> list[Problem]:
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
