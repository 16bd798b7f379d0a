"""Changes a library's internals, and fails at once when what it would change has moved."""

import functools
import importlib.util
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

Effect = Literal["results", "safety", "privacy", "metrics", "support", "speed"]
"""What a run would lose without a patch. docs/upgrading.md explains each."""


class PatchError(RuntimeError):
    """A module or an attribute that a patch needs is not in the installed library."""

    @classmethod  # Not `__init__`, since Ray rebuilds an error from its message.
    def of(cls, patch: str, cause: object) -> "PatchError":
        return cls(
            f"The patch {patch} does not fit the installed library: {cause}. "
            "Use a shipped image, or follow docs/upgrading.md."
        )


@dataclass(frozen=True)
class Patch:
    change: Callable[[Any], None]
    """Takes the imported module and alters it. Its docstring gives the reason."""
    module: str
    effect: Effect

    def apply(self, module: Any) -> None:
        with applying(self.change.__name__):
            self.change(module)


def install(patches: Iterable[Patch]) -> None:
    """Have each patch applied when its module is first imported, and raise now if that module is gone."""
    import wrapt

    for patch in patches:
        if _is_gone(patch.module):
            raise PatchError.of(patch.change.__name__, f"there is no module {patch.module}")
        wrapt.register_post_import_hook(patch.apply, patch.module)


@contextmanager
def applying(patch: str) -> Iterator[None]:
    """Turn a missing attribute or module inside the block into a `PatchError` that names `patch`."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise PatchError.of(patch, error) from error


def require(owner: Any, *names: str) -> None:
    """Raise `AttributeError` unless `owner` has all of these attributes. A name may be a dotted path."""
    operator.attrgetter(*names)(owner)


def replace(owner: Any, name: str, value: Any) -> None:
    """Set an attribute that must already exist. A plain assignment would add one that nothing reads."""
    require(owner, name)
    setattr(owner, name, value)


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace `owner.name` with the decorated function, which receives the original as its first argument."""
    original = getattr(owner, name)

    def decorate(function: Callable[..., Any]) -> None:
        def plain(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs)

        async def awaited(*args: Any, **kwargs: Any) -> Any:  # Ray asks each method whether it is async.
            return await function(original, *args, **kwargs)

        wrapper = awaited if inspect.iscoroutinefunction(function) else plain
        setattr(owner, name, functools.wraps(original)(wrapper))

    return decorate


def _is_gone(module: str) -> bool:
    """Return whether an installed package lacks this module. It looks for the file, and imports nothing."""
    package, *parts = module.split(".")
    spec = importlib.util.find_spec(package)
    if not spec or not spec.submodule_search_locations:  # As vLLM in a CPU image, where nothing can use it.
        return False
    paths = [Path(root, *parts) for root in spec.submodule_search_locations]
    return not any(path.with_suffix(".py").is_file() or (path / "__init__.py").is_file() for path in paths)
