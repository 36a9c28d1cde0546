"""The layers as modules. `crosskern.functional` has the formulas and the shapes."""

import math

import torch
from torch import Tensor, nn

from crosskern import _checks, backends, functional

Device = torch.device | str | int | None


def _parameter(shape: tuple[int, ...], device: Device, dtype: torch.dtype | None) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))


def _init_by_fan_in(weight: Tensor) -> None:
    """As `nn.Linear` does."""
    bound = 1 / math.sqrt(max(weight.shape[-1], 1))
    nn.init.uniform_(weight, -bound, bound)


class _Layer(nn.Module):
    def __init__(self, backend: str) -> None:
        super().__init__()
        backends.check_name(backend)
        self.backend = backend

    def _describe(self, **settings: object) -> str:
        if self.backend != "auto":
            settings["backend"] = self.backend
        return ", ".join(f"{name}={value!r}" for name, value in settings.items())


class _CrossLayers(_Layer):
    def __init__(
        self, shape: tuple[int, ...], backend: str, device: Device, dtype: torch.dtype | None
    ) -> None:
        super().__init__(backend)
        self.input_features = shape[-1]
        self.weights = _parameter(shape, device, dtype)
        self.bias = _parameter(shape, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _init_by_fan_in(self.weights)
        nn.init.zeros_(self.bias)


class Cross(_CrossLayers):
    """One Cross layer. Parameters: `weights` and `bias`, each (D,)."""

    def __init__(
        self,
        input_features: int,
        residual: bool = True,
        *,
        backend: str = "auto",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__((_checks.size("input_features", input_features),), backend, device, dtype)
        self.residual = residual

    def forward(self, x0: Tensor, x: Tensor) -> Tensor:
        return functional.cross(
            x0, x, self.weights, self.bias, residual=self.residual, backend=self.backend
        )

    def extra_repr(self) -> str:
        return self._describe(input_features=self.input_features, residual=self.residual)


class CrossNet(_CrossLayers):
    """A stack of Cross layers. Parameters: `weights` and `bias`, each (L, D)."""

    def __init__(
        self,
        input_features: int,
        num_layers: int,
        *,
        backend: str = "auto",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        shape = (
            _checks.size("num_layers", num_layers),
            _checks.size("input_features", input_features),
        )
        super().__init__(shape, backend, device, dtype)
        self.num_layers = shape[0]

    def forward(self, x0: Tensor) -> Tensor:
        return functional.cross_net(x0, self.weights, self.bias, backend=self.backend)

    def extra_repr(self) -> str:
        return self._describe(input_features=self.input_features, num_layers=self.num_layers)


class AFMPool(_Layer):
    """AFM's attention pooling. Parameters: `weight` (T, K), `bias` (T,) and `score` (T,).

    Attention dropout is on in training mode only.
    """

    def __init__(
        self,
        embed_dim: int,
        attention_dim: int,
        attention_dropout: float = 0.0,
        bias: bool = True,
        *,
        backend: str = "auto",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(backend)
        _checks.check_probability("attention_dropout", attention_dropout)
        self.embed_dim = _checks.size("embed_dim", embed_dim)
        self.attention_dim = _checks.size("attention_dim", attention_dim)
        self.attention_dropout = attention_dropout
        self.weight = _parameter((self.attention_dim, self.embed_dim), device, dtype)
        self.bias: nn.Parameter | None
        self.register_parameter(
            "bias", _parameter((self.attention_dim,), device, dtype) if bias else None
        )
        self.score = _parameter((self.attention_dim,), device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _init_by_fan_in(self.weight)
        _init_by_fan_in(self.score)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(
        self, embeddings: Tensor, mask: Tensor | None = None, return_attention: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        return functional.afm_pool(
            embeddings,
            self.weight,
            self.bias,
            self.score,
            mask=mask,
            dropout_p=self.attention_dropout if self.training else 0.0,
            return_attention=return_attention,
            backend=self.backend,
        )

    def extra_repr(self) -> str:
        return self._describe(
            embed_dim=self.embed_dim,
            attention_dim=self.attention_dim,
            attention_dropout=self.attention_dropout,
            bias=self.bias is not None,
        )


class FMPool(_Layer):
    """FM pooling. It has no parameters, and takes `device` and `dtype` only to be like the rest."""

    def __init__(
        self, *, backend: str = "auto", device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(backend)

    def reset_parameters(self) -> None:
        """There is nothing to reset."""

    def forward(self, embeddings: Tensor, mask: Tensor | None = None) -> Tensor:
        return functional.fm_pool(embeddings, mask=mask, backend=self.backend)

    def extra_repr(self) -> str:
        return self._describe()
