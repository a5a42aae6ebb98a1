"""A table with one rule for each op."""

from collections.abc import Callable
from typing import Any, TypeVar

from xdsl.ir import Operation

_Rule = TypeVar("_Rule", bound=Callable[..., Any])


class Rules(dict[str, Callable[..., Any]]):
    def __call__(self, *ops: str | type[Operation]) -> Callable[[_Rule], _Rule]:
        """Registers the decorated function for these ops, given by class or by name."""

        def register(rule: _Rule) -> _Rule:
            self.update({op if isinstance(op, str) else op.name: rule for op in ops})
            return rule

        return register
