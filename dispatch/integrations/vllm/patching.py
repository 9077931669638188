"""Adding a hook to a method of one of vLLM's classes."""

from collections.abc import Callable
from functools import wraps
from typing import Any


def run_after(owner: type, name: str, hook: Callable[..., object]) -> None:
    """Make the method `name` of the class `owner` call `hook` with the same arguments before it returns."""
    original = getattr(owner, name)

    @wraps(original)
    def original_and_hook(*arguments: Any, **options: Any) -> Any:
        result = original(*arguments, **options)
        hook(*arguments, **options)
        return result

    setattr(owner, name, original_and_hook)
