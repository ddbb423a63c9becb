"""A mapping for results. Unlike a MappingProxyType, it survives pickle, deepcopy and asdict."""

from __future__ import annotations

from typing import Dict, NoReturn, TypeVar

_K = TypeVar("_K")
_V = TypeVar("_V")


class ReadOnlyDict(Dict[_K, _V]):
    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("this mapping is read-only; dict(...) gives a copy that can be changed")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (dict(self),)
