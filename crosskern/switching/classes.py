"""The subclasses that switched layers become.

Swapping the class leaves all state where it is. A method patched onto the object would point
DataParallel's replicas back at the original.
"""

import functools
import inspect
from typing import Any, ClassVar, SupportsIndex

from torch import Tensor, nn

from crosskern.switching import libraries


class Switched(nn.Module):
    original_class: ClassVar[type[nn.Module]]
    crosskern_backend: ClassVar[str]

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """A class made at run time has no name to be pickled under."""
        state = self.__getstate__()
        for name, value in state.items():
            if isinstance(value, Tensor) and not value.is_leaf:
                state[name] = value.detach()  # The last call's attention, which cannot be copied.
        return restore, (self.original_class, self.crosskern_backend), state


def restore(original: Any, backend: str) -> nn.Module:
    """Users' pickles name this function, so it must keep its place and its arguments."""
    return object.__new__(switched_class(original, backend))


@functools.cache
def switched_class(original: type[nn.Module], backend: str) -> type[nn.Module]:
    found = libraries.find(original)
    if found is None:
        return original  # A pickle from a version of the library that had it in another place.
    layout = found[1]
    own_method = getattr(original, layout.method)
    names = tuple(inspect.signature(own_method).parameters)[1:]

    @functools.wraps(own_method)
    def method(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        inputs = args
        if kwargs and kwargs.keys() == set(names[len(args) :]):
            inputs += tuple(kwargs[name] for name in names[len(args) :])
        result = None
        if len(inputs) == len(names) == len(args) + len(kwargs):
            result = layout.run(layer, backend, *inputs)
        return own_method(layer, *args, **kwargs) if result is None else result

    members = {layout.method: method, "original_class": original, "crosskern_backend": backend}
    # The name stays, since libraries file checkpoints under it.
    return type(original.__name__, (Switched, original), members | {"__module__": __name__})
