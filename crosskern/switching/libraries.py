"""Where each library keeps its weights. Classes are known by name, so none is imported."""

from typing import Any

import torch
from torch import Tensor

from crosskern.switching.layouts import Afm, CrossStack, CrossStep, Fm, Layout, class_path

NAMES = "DeepCTR-Torch, torchfm, FuxiCTR, torch-rechub, TorchRec and RecBole"


def _summed(pooled: Tensor) -> Tensor:
    return pooled.sum(1, keepdim=True)


def _summed_if_asked(layer: Any, pooled: Tensor) -> Tensor:
    return _summed(pooled) if layer.reduce_sum else pooled


def _finish_torchfm_afm(layer: Any, pooled: Tensor) -> Tensor:
    return layer.fc(torch.nn.functional.dropout(pooled, layer.dropouts[1], layer.training))


_DEEPCTR = "deepctr_torch.layers.interaction"
_FUXICTR = "fuxictr.pytorch.layers.interactions"
_RECBOLE = "recbole.model.context_aware_recommender"
_LINEAR_STACK = CrossStack("w.*.weight", "b.*", depth="num_layers")

LAYOUTS: dict[str, Layout] = {
    f"{_DEEPCTR}.CrossNet": CrossStack(
        "kernels",
        "bias",
        depth="layer_num",
        applies=lambda layer: layer.parameterization == "vector",
        otherwise="it is a matrix Cross",
    ),
    f"{_DEEPCTR}.AFMLayer": Afm(
        "attention_W",
        "attention_b",
        "projection_h",
        lambda layer, pooled: torch.tensordot(layer.dropout(pooled), layer.projection_p, 1),
        weight_is_transposed=True,
        takes_list=True,
        attention="normalized_att_score",
    ),
    f"{_DEEPCTR}.FM": Fm(lambda layer, pooled: _summed(pooled)),
    f"{_DEEPCTR}.BiInteractionPooling": Fm(lambda layer, pooled: pooled.unsqueeze(1)),
    "torchfm.layer.CrossNetwork": _LINEAR_STACK,
    "torchfm.layer.AttentionalFactorizationMachine": Afm(
        "attention.weight",
        "attention.bias",
        "projection.weight",
        _finish_torchfm_afm,
        score_bias="projection.bias",
        attention_dropout=lambda layer: layer.dropouts[0],
    ),
    "torchfm.layer.FactorizationMachine": Fm(_summed_if_asked),
    f"{_FUXICTR}.cross_net.CrossNet": CrossStack(
        "cross_net.*.weight.weight",
        "cross_net.*.bias",
        depth="num_layers",
        children=(f"{_FUXICTR}.cross_net.CrossInteraction",),
    ),
    f"{_FUXICTR}.cross_net.CrossInteraction": CrossStep("weight.weight", "bias"),
    f"{_FUXICTR}.inner_product.InnerProductInteraction": Fm(
        lambda layer, pooled: _summed(pooled) if layer._output_type == "product_sum" else pooled,
        applies=lambda layer: layer._output_type in ("product_sum", "bi_interaction"),
        otherwise="it returns each pair's product, and does not pool them",
    ),
    "torch_rechub.basic.layers.CrossNetwork": _LINEAR_STACK,
    "torch_rechub.basic.layers.CrossLayer": CrossStep("w.weight", "b"),
    "torch_rechub.basic.layers.FM": Fm(_summed_if_asked),
    "torchrec.modules.crossnet.VectorCrossNet": CrossStack(
        "kernels.*", "bias.*", depth="_num_layers"
    ),
    f"{_RECBOLE}.dcn.DCN": CrossStack(
        "cross_layer_w.*", "cross_layer_b.*", depth="cross_layer_num", method="cross_network"
    ),
    f"{_RECBOLE}.afm.AFM": Afm(
        "attlayer.w.weight",
        None,
        "attlayer.h",
        lambda layer, pooled: _summed(layer.dropout_layer(pooled) * layer.p),
        method="afm_layer",
        helpers=("build_cross",),
        children=("recbole.model.layers.AttLayer",),
    ),
    "recbole.model.layers.BaseFactorizationMachine": Fm(_summed_if_asked),
}

_PACKAGES = {path.partition(".")[0] for path in LAYOUTS}
_LOOK_ALIKES = {
    "torch_rechub.models.ranking.afm.AFM": "its softmax is over one value: it is another function",
    "torchrec.modules.deepfm.FactorizationMachine": "it does not pool pairs of fields",
}


def find(cls: type) -> tuple[type, Layout] | None:
    """The library class that `cls` is or descends from, and its layout."""
    for base in cls.__mro__:
        if layout := LAYOUTS.get(class_path(base)):
            return base, layout
    return None


def look_alike(cls: type) -> str | None:
    """Why a library class that users might expect to be switched is not."""
    if cls.__module__.partition(".")[0] in _PACKAGES and "CrossNet" in cls.__name__:
        return "it is a matrix or low-rank Cross"
    return _LOOK_ALIKES.get(class_path(cls))
