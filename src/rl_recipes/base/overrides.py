"""Overrides as Hydra spells them, read and written without Hydra, which is slow to import.

Text keeps the meaning that it has in a config file: `${...}` in it is a reference, which the framework
resolves.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from rl_recipes.base.problems import Refused, refusal, show
from rl_recipes.base.settings import COMMAND_LINE

Prefix = Literal["", "+", "++"]
T = TypeVar("T")

MAX_DEPTH = 32

_NAME = r"[A-Za-z_$][A-Za-z0-9_$-]*"
_KEY = re.compile(rf"{_NAME}(?:\.(?:{_NAME}|0|[1-9][0-9]*))*")

_DIGITS = r"[0-9](?:_?[0-9])*"
_WHOLE = r"(?:0|[1-9](?:_?[0-9])*)"
_DECIMAL = rf"(?:{_WHOLE}\.|{_WHOLE}?\.{_DIGITS})"
_INT = re.compile(rf"[+-]?{_WHOLE}")
_FLOAT = re.compile(rf"[+-]?(?:{_DECIMAL}|(?:{_WHOLE}|{_DECIMAL})e[+-]?{_DIGITS}|inf|nan)", re.IGNORECASE)
_WORDS = {"true": True, "false": False, "null": None}

_SPECIAL = r"[\\()\[\]{}:=, \t]"
_LETTER = rf"\\{_SPECIAL}|[A-Za-z0-9_/\\+.$%*@?|-]"
_BARE_KEY = re.compile(rf"(?:[ \t]*(?:{_LETTER}))++")
_BARE_VALUE = re.compile(rf"(?:[ \t]*(?:\$\{{[^}}]+\}}|:|{_LETTER}))+")
_ESCAPE = re.compile(rf"(\$\{{[^}}]+\}})|\\({_SPECIAL})")
_QUOTED = re.compile(r"""(['"])((?:\\.|(?!\1)[^\\])*)\1""", re.DOTALL)
_SPACE = re.compile(r"[ \t]*")
_PLAIN = re.compile(r"[A-Za-z0-9_/.@+:-]+")


@dataclass(frozen=True)
class Override:
    key: str
    value: Any
    prefix: Prefix = ""

    def __str__(self) -> str:
        if not _KEY.fullmatch(self.key):
            raise _bad_key(self.key, origin=None)
        if "\0" in (value := spell(self.value)):
            raise refusal(self.key, "A command line cannot carry the character NUL.", "Remove it.")
        return f"{self.prefix}{self.key}={value}"


def parse(text: str) -> Override:
    """Read `key=value`, `+key=value` or `++key=value`."""
    head, equals, written = text.partition("=")
    if head.startswith("~"):
        message = "Deleting a key with ~ is not supported."
        raise refusal(head[1:], message, f"Set {head[1:]}=null, or the value that you want.", COMMAND_LINE)
    if not equals:
        raise refusal(
            text, "This is not an override.", "Write key=value, with no space around =.", COMMAND_LINE
        )
    prefix: Prefix = "++" if head.startswith("++") else "+" if head.startswith("+") else ""
    key = head.removeprefix(prefix)
    if not _KEY.fullmatch(key):
        raise _bad_key(key or text, COMMAND_LINE)
    return Override(key, _Reader(key, written).whole(), prefix)


def spell(value: Any) -> str:
    """Write a value so that Hydra reads back exactly that: the text `1e-6` stays text."""
    if value is None or isinstance(value, bool):
        return show(value)
    if isinstance(value, int | float):
        return repr(value)
    if isinstance(value, str):
        return value if _PLAIN.fullmatch(value) and _scalar(value) == value else _quote(value)
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{_spell_name(name)}:{spell(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(spell, value)) + "]"
    raise TypeError(f"{type(value).__name__} is not a JSON value")


def _quote(text: str) -> str:
    # Inside quotes, backslashes are special only where they run up to a quote.
    escaped = re.sub(r"(\\*)('|\Z)", lambda found: found[1] * 2 + ("\\'" if found[2] else ""), text)
    return f"'{escaped}'"


def _spell_name(name: Any) -> str:
    """A mapping's key. Hydra has no quotes for these, so some text cannot be one."""
    if not isinstance(name, str):
        return spell(name)
    escaped = re.sub(_SPECIAL, r"\\\g<0>", name)
    if not _BARE_KEY.fullmatch(escaped) or _scalar(escaped) != name:
        message = "Hydra's command line cannot carry this text as a key in a mapping."
        raise refusal(name, message, "Rename it: begin with a letter, and use only letters, digits, _ and -.")
    return escaped


def _bad_key(key: str, origin: str | None) -> Refused:
    fix = "Join names with dots. A name begins with a letter or _, and holds only letters, digits, _ and -."
    return refusal(key, "This is not a valid key.", fix, origin)


def _scalar(bare: str) -> Any:
    if bare.lower() in _WORDS:
        return _WORDS[bare.lower()]
    if _INT.fullmatch(bare) and len(bare) < 4000:  # Python refuses to convert longer ones
        return int(bare)
    if _FLOAT.fullmatch(bare):
        return float(bare)
    return _ESCAPE.sub(lambda found: found[1] or found[2], bare)


@dataclass
class _Reader:
    """Recursive descent over one override's value."""

    key: str
    text: str
    at: int = 0

    def whole(self) -> Any:
        if not self.text.strip(" \t"):
            return ""
        value = self.value(depth=0)
        if self.take(","):
            message = "Values with commas between them are a sweep, and a run takes one value."
            raise self.wrong(message, f"For a list, write {self.key}=[{self.text}]. {self.quoting()}")
        if self.take("("):
            message = (
                "Hydra takes name(...) for one of its functions, such as a sweep, and a run takes one value."
            )
            raise self.wrong(message, f"Write the value itself. {self.quoting()}")
        if self.at < len(self.text):
            raise self.unexpected("the end")
        return value

    def value(self, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise self.wrong(f"The value is nested more than {MAX_DEPTH} deep.", "Flatten it.")
        if self.take("["):
            return self.members("]", lambda: self.value(depth + 1))
        if self.take("{"):
            return dict(self.members("}", lambda: self.pair(depth + 1)))
        if quoted := self.match(_QUOTED):
            quote, body = quoted.groups()
            return re.sub(rf"(\\+)({quote}|\Z)", lambda found: "\\" * (len(found[1]) // 2) + found[2], body)
        if self.text.startswith(("'", '"'), self.at):
            raise self.wrong("A quote is never closed.", f"Add the closing {self.text[self.at]}.")
        if bare := self.match(_BARE_VALUE):
            return _scalar(bare[0])
        raise self.unexpected("a value")

    def pair(self, depth: int) -> tuple[Any, Any]:
        self.match(_SPACE)
        if not (name := self.match(_BARE_KEY)):
            raise self.unexpected("a key without quotes")
        if not self.take(":"):
            raise self.unexpected("a colon")
        return _scalar(name[0]), self.value(depth)

    def members(self, closer: str, read: Callable[[], T]) -> list[T]:
        found: list[T] = []
        while not self.take(closer):
            if found and not self.take(","):
                raise self.unexpected(f"a comma or {closer}")
            found.append(read())
        return found

    def take(self, mark: str) -> bool:
        self.match(_SPACE)
        if taken := self.text.startswith(mark, self.at):
            self.at += len(mark)
        return taken

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.at):
            self.at = found.end()
        return found

    def unexpected(self, wanted: str) -> Refused:
        found = repr(self.text[self.at]) if self.at < len(self.text) else "the end"
        message = f"In {show(self.text)}, character {self.at + 1} should be {wanted}, but is {found}."
        return self.wrong(message, f"A list is [a,b] and a mapping is {{a:1,b:2}}. {self.quoting()}")

    def quoting(self) -> str:
        return f'For text, add quotes that outlast the shell: "{self.key}={_quote(self.text)}".'

    def wrong(self, message: str, fix: str) -> Refused:
        return refusal(self.key, message, fix, COMMAND_LINE)
