"""Generates the JSON Schema of a stored format from the dataclass that defines it."""

from dataclasses import is_dataclass
from typing import Any

from pydantic import ConfigDict, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from rl_recipes.formats import FORMAT_VERSION


class _HandWritten(GenerateJsonSchema):
    """In a file that people write, an optional key is left out, and is never null."""

    def nullable_schema(self, schema: Any) -> dict[str, Any]:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> dict[str, Any]:
        return self.generate_inner(schema["schema"])

    def union_schema(self, schema: Any) -> dict[str, Any]:
        """List the types in one schema, since an error under `anyOf` does not say what is wrong."""
        choices = super().union_schema(schema)["anyOf"]
        merged = {keyword: value for choice in choices for keyword, value in choice.items()}
        return merged | {"type": [choice["type"] for choice in choices]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema(kind: Any, title: str, *, hand_written: bool = False) -> dict[str, Any]:
    """Return the schema of the file `title`, which holds the dataclass `kind` and a `format_version`.

    A field's docstring becomes its description. A `hand_written` file may have no unknown key and no null.
    """
    root, sections = _generate(kind, hand_written)
    for base in filter(is_dataclass, kind.__mro__[1:]):  # pydantic misses the docstrings of inherited fields.
        for name, inherited in _generate(base, hand_written)[0]["properties"].items():
            root["properties"][name] = inherited | root["properties"][name]
    version = {"const": FORMAT_VERSION, "description": f"Write format_version: {FORMAT_VERSION}."}
    return {
        "$schema": GenerateJsonSchema.schema_dialect,
        **root,
        "title": title,
        "properties": {"format_version": version, **root["properties"]},
        "required": ["format_version", *root.get("required", ())],
        "$defs": sections,
    }


def _generate(kind: Any, hand_written: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the schema of `kind`, and those of the sections that it refers to."""
    config = ConfigDict(use_attribute_docstrings=True, extra="forbid" if hand_written else "ignore")
    # pydantic takes no config for a dataclass itself, but passes that of a list down to it.
    adapter = TypeAdapter(list[kind], config=config)
    generator = _HandWritten if hand_written else GenerateJsonSchema
    sections = adapter.json_schema(schema_generator=generator)["$defs"]
    return sections.pop(kind.__name__), sections
