"""Small, whole models on the layers.

Each is called as `model(ids, values=None)`, both (B, F), and returns (B,). `values` scales each
feature's embedding and linear weight, and a value of 0 means that the feature is absent.
"""

from crosskern.models.dcn import DCN
from crosskern.models.factorization import AFM, FM, Explanation, Linear

__all__ = ["AFM", "DCN", "FM", "Explanation", "Linear"]
