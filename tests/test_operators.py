"""The torch operators, called directly."""

import pytest
import torch

from crosskern._operators import SCHEMAS
from crosskern.backends import OPERATORS, resolve


def arguments_of(backend, name, dtype=torch.float32, flags=True):
    """Valid arguments for an operator, by name."""
    operators = OPERATORS[resolve(backend.backend, backend.device)]
    operator = name.rsplit("_", 1)[0]
    case = backend.case(operator, dtype=dtype, masked="pool" in operator)
    known = case.inputs | case.options | {"grad": case.grads[0], "dropout_p": 0.25}
    known["seed"] = torch.tensor(5, device=backend.device)

    def pick(function, flag):
        return {a.name: known.get(a.name, flag) for a in function._schema.arguments}

    forward = getattr(operators, f"{operator}_forward")
    saved = forward(**pick(forward, True))
    if operator == "cross_net":
        known["dots"] = saved[1]
    elif operator == "afm_pool":
        known |= {"attention": saved[1], "grad_attention": saved[1] * 2, "relu_bits": saved[2]}
    return getattr(operators, name), pick(getattr(operators, name), flags)


@pytest.mark.parametrize(
    ("dtype", "flags"), [(torch.float16, True), (torch.float64, False)], ids=str
)
@pytest.mark.parametrize("name", SCHEMAS)
def test_opcheck(backend, name, dtype, flags):
    operator, arguments = arguments_of(backend, name, dtype, flags)
    report = torch.library.opcheck(operator, tuple(arguments.values()))
    assert set(report.values()) == {"SUCCESS"}


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


FAULTS = {
    "extra axis": lambda t: t[None],
    "shorter": lambda t: t[..., 1:] if t.dim() else t.expand(0),
    "fewer rows": lambda t: t[1:] if t.dim() else t.expand(2),
    "int8": lambda t: t.to(torch.int8),
    "bfloat16": lambda t: t.to(torch.bfloat16),
    "sparse": lambda t: t.to_sparse(),
    "meta": lambda t: t.to("meta"),
    "freed": freed,
    "none": lambda t: None,
}
# No other argument has that size or dtype to disagree with.
STILL_VALID = [
    ("cross_net_forward", "x0", "fewer rows"),
    ("fm_pool_forward", "embeddings", "shorter"),
    ("fm_pool_forward", "embeddings", "bfloat16"),
]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", SCHEMAS)
def test_bad_tensors_raise(backend, name, fault):
    operator, arguments = arguments_of(backend, name)
    optional = {a.name for a in operator._schema.arguments if "Optional" in str(a.type)} - {"seed"}
    for key, value in arguments.items():
        if not torch.is_tensor(value) or (fault == "none" and key in optional):
            continue
        if (name, key, fault) in STILL_VALID:
            continue
        spoiled = arguments | {key: FAULTS[fault](value)}
        with pytest.raises((RuntimeError, ValueError, TypeError)):
            operator(**spoiled)


@pytest.mark.parametrize("p", [-1.0, 2.0, torch.nan])
def test_bad_dropout_raises(backend, p):
    operator, arguments = arguments_of(backend, "afm_pool_forward")
    with pytest.raises((RuntimeError, ValueError), match="dropout_p must be in"):
        operator(**arguments | {"dropout_p": p})


def test_a_size_that_cannot_be_allocated_raises(backend):
    embeddings = torch.ones(1, device=backend.device).expand(2**61, 2, 1)
    with pytest.raises(RuntimeError, match=r"memory|overflow"):
        OPERATORS[backend.backend].fm_pool_forward(embeddings, None)
