"""Operators that torch's own samples lack, hard cases of others, and chains that ONNX Runtime fuses."""

from __future__ import annotations

import torch
from torch.nn import functional as F

from benchmarks.differential import Case

_random = torch.Generator().manual_seed(0)
X, MAP = torch.randn(3, 8, generator=_random), torch.randn(1, 2, 8, 8, generator=_random)
WEIGHT, KERNEL = torch.randn(5, 8, generator=_random), torch.randn(16, 2, 3, 3, generator=_random)
N, IDS = torch.randint(1, 9, (3, 8), generator=_random), torch.randint(3, (3, 8), generator=_random)
MASK, POSITIVE = torch.arange(24).view(3, 8) % 3 > 0, MAP.abs() + 0.1
_STATISTICS = torch.zeros(16), torch.ones(16)
_INF = float("inf")


def _log_softmax(x: torch.Tensor) -> torch.Tensor:
    return x.log_softmax(1)


def _attention(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(x[..., :3, :], x, x, mask)


def _layouts(x: torch.Tensor) -> list[torch.Tensor]:
    turned, aten = x.swapaxes(0, 1), torch.ops.aten
    moved = [
        x.swapdims(0, 1),
        x.moveaxis(0, 1),
        turned.contiguous(),
        aten._unsafe_view(x, [24]),
        aten.alias(x),
    ]
    return [
        *moved,
        x.detach(),
        torch.concat([x, x]),
        torch.concatenate([x, x]),
        x.repeat_interleave(2, 1),
        x[IDS],
    ]


def _casts(x: torch.Tensor) -> list[torch.Tensor]:
    return [x.type_as(X), x.double(), x.bool(), torch.ops.aten._to_copy(x, dtype=torch.int64)]


def _written(x: torch.Tensor) -> list[torch.Tensor]:
    copy = x.clone()
    copy[:, 1] = x[:, 2]
    copy[0, 2:4] = 1
    return [copy]


def _made(x: torch.Tensor) -> list[torch.Tensor]:
    kinds = {"size": x.shape, "dtype": x.dtype}
    made = (
        torch.zeros(**kinds),
        torch.ones(**kinds),
        torch.full(fill_value=1, **kinds),
        torch.scalar_tensor(1, dtype=x.dtype),
    )
    return [x.bool() & one if x.dtype == torch.bool else torch.where(MASK, x, one) for one in made]


CASES = {
    "truncated integers": Case(lambda n: [torch.div(n, 3, rounding_mode="trunc"), n.fmod(3)], [N]),
    "floored integers": Case(lambda n, m: [n // 3, n // -3, n % 7, n % -7, n // m, n % m], [N, N + 1]),
    "floored floats": Case(
        lambda x: [x // 0.1, x % 0.1, x % -3, torch.div(x, 0.3, rounding_mode="trunc")], [X]
    ),
    "integer sums": Case(lambda n: [n.sum(), n.sum(1), n.cumsum(1), n.amax(1), n.amin(0), n.argmax(1)], [N]),
    "integer limits": Case(
        lambda n: [n.clamp(-5, 2**33), n.clamp_min(2), n.maximum(N), n.abs(), n.sign()], [N]
    ),
    "extremes": Case(lambda x: [x.amax(1), x.amin(0), x.argmax(1), *x.min(1), x.maximum(X)], [X]),
    "extremes of a new NaN": Case(lambda x: [(x.abs() / x).amax(1), (x * x - 1e-4).sqrt().argmin(1)], [X]),
    "a masked maximum": Case(lambda x, mask: x.masked_fill(~mask, -_INF).amax(1), [X, MASK]),
    "limits": Case(
        lambda x: [x.clamp_min(0), x.clamp(max=1), x.clip(-1, 1), F.relu6(x), F.normalize(x)], [X]
    ),
    "sorted values": Case(lambda x: [x.sort().values, x.gather(1, x.argsort()), x.topk(3).values], [X]),
    "sorted integers": Case(lambda n: [n.sort().values, n.gather(1, n.argsort()), n.topk(3).values], [N]),
    "an embedding": Case(lambda ids: F.embedding(ids, WEIGHT), [IDS]),
    "gather": Case(lambda x, ids: x.gather(1, ids), [X, IDS]),
    "index_select": Case(lambda x, ids: x.index_select(1, ids[0]), [X, IDS]),
    "an index": Case(lambda x, ids: x[ids], [X, IDS]),
    "scatter": Case(lambda x, ids: x.scatter(1, ids, 1.0), [X, IDS]),
    "a fused convolution": Case(
        lambda x: F.batch_norm(F.conv2d(x.log(), KERNEL), *_STATISTICS).relu(), [POSITIVE]
    ),
    "a decomposed one": Case(
        lambda x: torch.convolution(x, KERNEL, None, [1], [0], [1], False, [0], 1), [MAP]
    ),
    "a fused product": Case(lambda x: [F.linear(x, WEIGHT).relu(), F.gelu(F.linear(x, WEIGHT))], [X]),
    "pools": Case(
        lambda x: [F.max_pool1d(x[0], 2), F.max_pool2d(x.sqrt(), 2), F.max_pool3d(x[None], 2)], [POSITIVE]
    ),
    "a masked softmax": Case(lambda x, mask: x.masked_fill(~mask, -_INF).softmax(1).amax(1), [X, MASK]),
    "masked scores": Case(
        lambda x, m: [f(x.masked_fill(~m, -_INF)) for f in (_log_softmax, F.sigmoid, F.tanh)], [X, MASK]
    ),
    "a padded pool": Case(lambda x: F.max_pool2d(F.pad(x, (0, 1, 0, 1), value=-_INF), 3, 2), [MAP]),
    "attention": Case(_attention, [MAP, MASK]),
    "attention with a bias": Case(_attention, [MAP, X]),
    "dropout": Case(lambda x: [F.dropout(x, training=False), F.dropout2d(x, training=False)], [MAP]),
    "antialiasing": Case(
        lambda x: [F.interpolate(x, 5, mode=m, antialias=True) for m in ("bilinear", "bicubic")], [MAP]
    ),
    "fold": Case(lambda x: F.fold(F.unfold(x, 2), 8, 2), [MAP]),
    "ramps": Case(
        lambda x: [x + torch.arange(8), x + torch.arange(8.0), x * torch.linspace(0, 1, 8), x @ torch.eye(8)],
        [X],
    ),
    "other spellings": Case(
        lambda x: [x.multiply(2), x.divide(3), x.subtract(1), x.negative(), x.absolute()], [X]
    ),
    "comparisons": Case(
        lambda x: [x.greater(0), x.less(0), x.greater_equal(0), x.less_equal(0), x.not_equal(0)], [X]
    ),
    **{
        f"logic on {x.dtype}": Case(lambda a, b: [a & b, a | b, a ^ b, ~a], [x, x.flip(1)])
        for x in (MASK, N, N.byte())
    },
    **{
        f"{function.__name__[1:]} of {x.dtype}": Case(function, [x])
        for function in (_layouts, _casts, _made)
        for x in (X, N, N.byte(), MASK)
    },
}
# Apart, since one write has torch break the other operators of its export into parts.
WRITES = [Case(_written, [x]) for x in (X, N, N.byte(), MASK)]
