"""The four kinds of layer, each described by where a library keeps its weights.

A path such as "w.*.weight" leads from the layer to a parameter, or with `*` to one per list entry.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from crosskern import functional
from crosskern._checks import is_autocasting

_LISTS = (nn.ModuleList, nn.ParameterList)


def class_path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _has_rank(tensor: Any, rank: int) -> bool:
    """A torch.fx proxy has no rank to ask for, and is taken on trust."""
    return not isinstance(tensor, Tensor) or tensor.dim() == rank


def _members(module: Any, name: str, is_eager: bool) -> Iterable[Any]:
    """`getattr` on a module takes a microsecond. Tracers need it, so only eager calls skip it."""
    if name == "*":
        held = (module._parameters or module._modules) if is_eager else {}
        # A list's entries can be registered out of order, or not at all.
        keys = list(map(str, range(len(module))))
        return held.values() if list(held) == keys else module
    if is_eager and name in module._parameters:
        return (module._parameters[name],)
    return (module._modules[name] if name in module._modules else getattr(module, name),)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    method: str = "forward"  # the one to replace
    helpers: tuple[str, ...] = ()  # methods that it calls, which must be the library's own
    children: tuple[str, ...] = ()  # the library's classes whose calls are skipped
    # Whether a layer's settings make it the function that we compute, and what it is if not.
    applies: Callable[[Any], bool] = lambda layer: True
    otherwise: str = ""
    # Each step of the paths, once: its parent's path, its name, its path, and whether more follow.
    _steps: list[tuple[str, str, str, bool]] = dataclasses.field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        for path in filter(None, self._paths()):
            names = path.split(".")
            for depth, name in enumerate(names):
                parent, own = ".".join(names[:depth]), ".".join(names[: depth + 1])
                if (step := (parent, name, own, own != path)) not in self._steps:
                    self._steps.append(step)

    def _paths(self) -> tuple[str | None, ...]:
        return ()

    def compute(self, layer: Any, backend: str, weights: list[list[Any]], *inputs: Any) -> Any:
        """The library's result, or None for inputs of a form that only its own code handles."""
        raise NotImplementedError

    def run(self, layer: nn.Module, backend: str, *inputs: Any) -> Any:
        """Checked at each call, since a child can be pruned, hooked or replaced at any time."""
        is_eager = type(inputs[0]) is Tensor and not torch.compiler.is_compiling()
        weights = self._weights(layer, is_eager)
        if isinstance(weights, str) or not self.applies(layer):
            return None
        return self.compute(layer, backend, weights, *inputs)

    def why_not(self, layer: nn.Module) -> str | None:
        if parametrize.is_parametrized(layer):
            return "a weight is parametrised"
        try:
            weights = self._weights(layer) if self.applies(layer) else self.otherwise
        except AttributeError as error:
            return f"this version of the library lays it out differently ({error})"
        if isinstance(weights, str):
            return weights
        if not all(isinstance(weight, nn.Parameter) for group in weights for weight in group):
            return "a weight is pruned, or is not a Parameter"
        return None

    def _weights(self, layer: nn.Module, is_eager: bool = False) -> list[list[Any]] | str:
        """What each path leads to, or else why the children on the way cannot be skipped."""
        reached: dict[str, list[Any]] = {"": [layer]}
        for parent, name, path, is_child in self._steps:
            nodes = reached[path] = []
            for node in reached[parent]:
                nodes += _members(node, name, is_eager)
            for node in nodes if is_child else ():
                if not self._is_plain(node, path, is_eager):
                    return f"{path} is hooked, pruned, parametrised or of another class"
        return [reached[path] if path else [] for path in self._paths()]

    def _is_plain(self, child: Any, path: str, is_eager: bool) -> bool:
        """Whether reading its weights is all that calling it would do."""
        cls = type(child)
        if cls is nn.Linear:
            (bias,) = _members(child, "bias", is_eager)
            if bias is not None and f"{path}.bias" not in self._paths():
                return False
        elif (
            cls not in _LISTS
            and class_path(getattr(cls, "original_class", cls)) not in self.children
        ):
            return False
        return not (
            child._forward_pre_hooks
            or child._forward_hooks
            or child._backward_pre_hooks
            or child._backward_hooks
            or "forward" in child.__dict__
        )


@dataclasses.dataclass(frozen=True)
class CrossStack(Layout):
    weight: str
    bias: str
    depth: str  # the attribute that says how many layers run

    def _paths(self) -> tuple[str | None, ...]:
        return self.weight, self.bias

    def compute(self, layer: Any, backend: str, weights: list[list[Any]], *inputs: Any) -> Any:
        (x0,), depth = inputs, getattr(layer, self.depth)
        if not depth or not _has_rank(x0, 2):
            return None
        weight, bias = (
            _stacked(self.weight, weights[0], depth),
            _stacked(self.bias, weights[1], depth),
        )
        return functional.cross_net(x0, weight, bias, backend=backend)


def _stacked(path: str, tensors: list[Tensor], depth: int) -> Tensor:
    """(L, D), in as few operations as may be: each costs as much as a small batch's kernel."""
    if path.endswith(".weight"):  # Those of nn.Linear, each (1, D).
        return tensors[0] if depth == 1 else torch.cat(tensors[:depth])
    if "*" in path:
        return torch.stack(tensors[:depth]).flatten(1)
    (whole,) = tensors
    return (whole if isinstance(whole, Tensor) and len(whole) == depth else whole[:depth]).flatten(
        1
    )


@dataclasses.dataclass(frozen=True)
class CrossStep(Layout):
    """One layer, with no residual."""

    weight: str
    bias: str

    def _paths(self) -> tuple[str | None, ...]:
        return self.weight, self.bias

    def compute(self, layer: Any, backend: str, weights: list[list[Any]], *inputs: Any) -> Any:
        (x0, x), ((weight,), (bias,)) = inputs, weights
        if isinstance(x, Tensor) and x.shape != x0.shape:
            return None
        return functional.cross(x0, x, weight.flatten(), bias, residual=False, backend=backend)


@dataclasses.dataclass(frozen=True)
class Afm(Layout):
    weight: str
    bias: str | None
    score: str
    finish: Callable[[Any, Tensor], Tensor]  # from the pooled vector to the layer's output
    score_bias: str | None = None
    weight_is_transposed: bool = False  # (K, T)
    takes_list: bool = False  # of F tensors (B, 1, K)
    attention_dropout: Callable[[Any], float] = lambda layer: 0.0
    attention: str | None = None  # the attribute in which each call leaves it, as (B, P, 1)

    def _paths(self) -> tuple[str | None, ...]:
        return self.weight, self.bias, self.score, self.score_bias

    def compute(self, layer: Any, backend: str, weights: list[list[Any]], *inputs: Any) -> Any:
        (embeddings,), ((weight,), bias, (score,), score_bias) = inputs, weights
        if self.takes_list:
            if not embeddings or any(isinstance(e, Tensor) and e.size(1) != 1 for e in embeddings):
                return None
            embeddings = torch.cat(embeddings, 1)
        if not _has_rank(embeddings, 3):
            return None
        score = score.flatten()
        if score_bias:
            score = score + 0 * score_bias[0]  # It cancels, but DDP waits for its gradient.
        result: Any = functional.afm_pool(
            embeddings,
            weight.t() if self.weight_is_transposed else weight,
            bias[0] if bias else None,
            score,
            dropout_p=self.attention_dropout(layer) if layer.training else 0.0,
            return_attention=self.attention is not None,
            backend=backend,
        )
        if self.attention is None:
            return self.finish(layer, result)
        setattr(layer, self.attention, result[1].unsqueeze(2))
        return self.finish(layer, result[0])


@dataclasses.dataclass(frozen=True)
class Fm(Layout):
    finish: Callable[[Any, Tensor], Tensor]

    def compute(self, layer: Any, backend: str, weights: list[list[Any]], *inputs: Any) -> Any:
        (embeddings,) = inputs
        if isinstance(embeddings, Tensor):
            if embeddings.dim() != 3 or not embeddings.is_floating_point():
                return None
            if embeddings.is_cuda and embeddings.itemsize == 2 and is_autocasting(embeddings):
                embeddings = embeddings.float()  # As CUDA's autocast does for the libraries' sums.
        return self.finish(layer, functional.fm_pool(embeddings, backend=backend))
