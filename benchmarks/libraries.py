"""Loads the real files of the libraries in `libraries.txt`, and builds their layers and models.

Some packages' `__init__` is not run: DeepCTR's asks a web server for its latest version, and the
others import large dependencies that the layers do not use.
"""

import collections
import importlib
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

FOLDER = Path(__file__).parents[1] / "build" / "libraries"
_NOT_INITIALISED = (
    "deepctr_torch",
    "fuxictr.pytorch.layers",
    "fuxictr.pytorch.layers.interactions",
    "recbole.model.context_aware_recommender",
    "torch_rechub",
    "torch_rechub.models",
    "torch_rechub.models.ranking",
    "torch_rechub.utils",
    "torchrec",
    "torchrec.modules",
)
VOCABULARY = 1000


def load(path: str) -> Any:
    """A class, by its full name."""
    if not FOLDER.exists():
        raise ModuleNotFoundError(f"{path} is not installed: run `make test-tools`")
    if str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))
        for name in _NOT_INITIALISED:
            sys.modules[name] = package = types.ModuleType(name)
            package.__path__ = [str(FOLDER.joinpath(*name.split(".")))]
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def _names(fields: int) -> list[str]:
    return [f"field{i}" for i in range(fields)]


def _by_name(ids: Tensor) -> dict[str, Tensor]:
    return dict(zip(_names(ids.shape[1]), ids.unbind(1), strict=True))


def recbole_model(name: str, fields: int, width: int, **settings: Any) -> nn.Module:
    """On as much of RecBole's configuration and data set as a model reads."""
    config = {"embedding_size": width, "device": "cpu", "LABEL_FIELD": "label", "reg_weight": 0.1}
    token = load("recbole.utils.FeatureType").TOKEN
    dataset = types.SimpleNamespace(
        fields=lambda source: _names(fields),
        field2type=dict.fromkeys(_names(fields), token),
        num=lambda field: VOCABULARY,
    )
    defaults = collections.defaultdict(lambda: None, config | {"dropout_prob": 0.0} | settings)
    return load(f"recbole.model.context_aware_recommender.{name.lower()}.{name}")(defaults, dataset)


Predict = Callable[[nn.Module, Tensor], Tensor]


def whole_model(
    library: str, kind: str, fields: int, width: int, size: int, hidden: list[int], dropout: float
) -> tuple[nn.Module, Predict]:
    """A "DCN" of `size` layers or an "AFM" of `size` units, and how to call it on (B, F) ids.

    `dropout` is never on the attention.
    """
    if library == "deepctr":
        feature = load("deepctr_torch.inputs.SparseFeat")
        columns = [feature(name, VOCABULARY, width) for name in _names(fields)]
        settings: Any = {
            "DCN": {"cross_num": size, "dnn_hidden_units": hidden, "dnn_dropout": dropout},
            "AFM": {"attention_factor": size, "afm_dropout": dropout},
        }[kind]
        model = load(f"deepctr_torch.models.{kind}")(columns, columns, init_std=0.1, **settings)
        return model, lambda model, ids: model(ids.float()).squeeze(1)
    if library == "torchfm":
        sizes = [VOCABULARY] * fields, width, size
        if kind == "DCN":
            model = load("torchfm.model.dcn.DeepCrossNetworkModel")(*sizes, hidden, dropout)
        else:
            model = load("torchfm.model.afm.AttentionalFactorizationMachineModel")(
                *sizes, (0, dropout)
            )
        return model, lambda model, ids: model(ids)
    if library == "rechub":
        feature = load("torch_rechub.basic.features.SparseFeature")
        features = [feature(name, VOCABULARY, width) for name in _names(fields)]
        arguments = (size, {"dims": hidden, "dropout": dropout}) if kind == "DCN" else (width, size)
        model = load(f"torch_rechub.models.ranking.{kind.lower()}.{kind}")(features, *arguments)
        return model, lambda model, ids: model(_by_name(ids))
    options = {"cross_layer_num": size, "attention_size": size, "mlp_hidden_size": hidden}
    model = recbole_model(kind, fields, width, dropout_prob=dropout, **options)
    return model, lambda model, ids: torch.sigmoid(model(_by_name(ids)))


def _recbole_layer(name: str, fields: int, width: int, **settings: Any) -> nn.Module:
    model = recbole_model(name, fields, width, mlp_hidden_size=[2], **settings)
    for child in "token_embedding_table", "first_order_linear", "mlp_layers", "predict_layer":
        setattr(model, child, None)  # No part of the layer, which is a method of the model.
    return model


_DEEPCTR = "deepctr_torch.layers.interaction"
_FUXICTR = "fuxictr.pytorch.layers.interactions"
_RECHUB = "torch_rechub.basic.layers"

# Each takes F, K and a size: L for a Cross stack of width F·K, or T for an AFM.
LAYERS: dict[str, Callable[[int, int, int], nn.Module]] = {
    "deepctr cross_net": lambda f, k, n: load(f"{_DEEPCTR}.CrossNet")(f * k, n),
    "torchfm cross_net": lambda f, k, n: load("torchfm.layer.CrossNetwork")(f * k, n),
    "fuxictr cross_net": lambda f, k, n: load(f"{_FUXICTR}.cross_net.CrossNet")(f * k, n),
    "rechub cross_net": lambda f, k, n: load(f"{_RECHUB}.CrossNetwork")(f * k, n),
    "torchrec cross_net": lambda f, k, n: load("torchrec.modules.crossnet.VectorCrossNet")(
        f * k, n
    ),
    "recbole cross_net": lambda f, k, n: _recbole_layer("DCN", f, k, cross_layer_num=n),
    "fuxictr cross": lambda f, k, n: load(f"{_FUXICTR}.cross_net.CrossInteraction")(f * k),
    "rechub cross": lambda f, k, n: load(f"{_RECHUB}.CrossLayer")(f * k),
    "deepctr afm_pool": lambda f, k, n: load(f"{_DEEPCTR}.AFMLayer")(k, n),
    "torchfm afm_pool": lambda f, k, n: load("torchfm.layer.AttentionalFactorizationMachine")(
        k, n, (0, 0)
    ),
    "recbole afm_pool": lambda f, k, n: _recbole_layer("AFM", f, k, attention_size=n),
    "deepctr fm_pool": lambda *_: load(f"{_DEEPCTR}.FM")(),
    "deepctr fm_pool vector": lambda *_: load(f"{_DEEPCTR}.BiInteractionPooling")(),
    "torchfm fm_pool": lambda *_: load("torchfm.layer.FactorizationMachine")(),
    "torchfm fm_pool vector": lambda *_: load("torchfm.layer.FactorizationMachine")(False),
    "fuxictr fm_pool": lambda f, k, n: load(f"{_FUXICTR}.inner_product.InnerProductInteraction")(f),
    "fuxictr fm_pool vector": lambda f, k, n: load(
        f"{_FUXICTR}.inner_product.InnerProductInteraction"
    )(f, "bi_interaction"),
    "rechub fm_pool": lambda *_: load(f"{_RECHUB}.FM")(),
    "rechub fm_pool vector": lambda *_: load(f"{_RECHUB}.FM")(False),
    "recbole fm_pool": lambda *_: load("recbole.model.layers.BaseFactorizationMachine")(),
    "recbole fm_pool vector": lambda *_: load("recbole.model.layers.BaseFactorizationMachine")(
        False
    ),
}


class Host(nn.Module):
    """A small model around one of LAYERS, which feeds it (B, F, K) embeddings in its own form."""

    def __init__(self, name: str, fields: int, width: int, size: int) -> None:
        super().__init__()
        self.library, self.operator, *_ = name.split()
        self.fields = fields
        self.layer: Any = LAYERS[name](fields, width, size)

    def prepare(self, embeddings: Tensor) -> tuple[Callable[..., Tensor], list[Tensor]]:
        """What to call, and the tensors to call it on."""
        if self.operator == "cross":
            return self.layer, [embeddings.flatten(1), embeddings.flatten(1).tanh()]
        if self.operator == "cross_net":
            layer = self.layer.cross_network if self.library == "recbole" else self.layer
            return layer, [embeddings.flatten(1)]
        if (self.library, self.operator) == ("deepctr", "afm_pool"):
            split = embeddings.split(1, 1)
            return lambda *each: self.layer(list(each)), [split[i] for i in range(self.fields)]
        if (self.library, self.operator) == ("recbole", "afm_pool"):
            return self.layer.afm_layer, [embeddings]
        return self.layer, [embeddings]

    def forward(self, embeddings: Tensor) -> Tensor:
        layer, inputs = self.prepare(embeddings)
        return layer(*inputs)
