"""The operators that ONNX Runtime is trusted with. A model that uses any other runs on the walker.

Agreement on a few random inputs proves little, so an operator is listed only once `benchmarks/operators.py` covers
it and finds no difference.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from dag.bundle.reader import Bundle
from dag.engines.walker import WalkerBackend
from dag.graph.structure import tensors_in
from dag.pytorch import private

_BY_KINDS = {
    "float int byte bool": """
        _to_copy _unsafe_view acos acosh alias alias_copy as_strided asin asinh atan atanh atleast_1d
        atleast_2d atleast_3d broadcast_tensors broadcast_to cat channel_shuffle clone column_stack concat
        concatenate constant_pad_nd contiguous copy cos cosh count_nonzero deg2rad detach diag_embed diff
        div dstack eq erf erfc exp exp2 expand expand_as expand_copy expm1 fill flatten flip fliplr flipud
        full full_like gather ge gt hstack index index_add index_copy index_fill index_put index_select
        isinf le log log10 log1p log2 logical_and logical_not logical_or logical_xor logsumexp lt mT
        masked_scatter max maximum meshgrid min minimum moveaxis movedim mul nan_to_num narrow ne new_full
        new_ones new_zeros numpy_T ones ones_like outer pad permute pixel_unshuffle rad2deg ravel reciprocal
        repeat repeat_interleave.self_int reshape reshape_as roll rot90 rsqrt scalar_tensor scatter
        scatter_add select select_scatter sigmoid sign sin sinh slice slice_scatter sqrt squeeze stack sum
        swapaxes swapdims t take take_along_dim tan tanh tensor_split tile to transpose true_divide type_as
        unbind unflatten unfold unsqueeze view view_as vstack xlogy zero zeros zeros_like""",
    "float int byte": """
        abs add addcmul amax amin aminmax argmax argmin bucketize clamp clamp_max clamp_min cross cumsum
        floor_divide fmod isclose isin linalg_cross masked_fill remainder rsub sub threshold""",
    "float int bool": """
        all any chunk split split_with_sizes tril triu unsafe_chunk unsafe_split""",
    "float int": """
        arange argsort hardtanh neg relu sort square topk""",
    "int byte bool": """
        __and__ __or__ __xor__ bitwise_and bitwise_not bitwise_or bitwise_xor""",
    "int": """
        bitwise_left_shift bitwise_right_shift""",
    "bool": """
        where""",
    "float byte": """
        _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d pixel_shuffle
        upsample_nearest1d upsample_nearest2d upsample_nearest3d""",
    "float": """
        _native_batch_norm_legit_no_training _upsample_bicubic2d_aa _upsample_bilinear2d_aa absolute
        adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d
        adaptive_max_pool3d addbmm addcdiv addmm addmv addr avg_pool1d avg_pool2d avg_pool3d baddbmm
        batch_norm bilinear bmm cdist ceil celu clip col2im conv1d conv2d conv3d conv_transpose1d
        conv_transpose2d conv_transpose3d convolution cosine_similarity dist divide dot dropout einsum elu
        embedding eye feature_dropout floor frac gelu glu greater greater_equal grid_sampler group_norm
        hardshrink hardsigmoid hardswish im2col inner instance_norm isfinite isnan layer_norm leaky_relu
        less less_equal linalg_norm linalg_vector_norm linear linspace log_softmax matmul max_pool1d
        max_pool1d_with_indices max_pool2d max_pool2d_with_indices max_pool3d max_pool3d_with_indices mean
        mish mm multiply mv nanmean nansum native_group_norm native_layer_norm negative not_equal
        pairwise_distance pow prelu prod relu6 rms_norm round scaled_dot_product_attention selu silu softmax
        softplus softshrink std std_mean subtract tensordot trunc upsample_bicubic2d upsample_bilinear2d
        upsample_trilinear3d var var_mean""",
}
TRUSTED = {
    (name, kind) for kinds, names in _BY_KINDS.items() for kind in kinds.split() for name in names.split()
}

_KINDS = {
    torch.float32: "float",
    torch.float64: "float",
    torch.int64: "int",
    torch.int32: "int",
    torch.bool: "bool",
}
# The exporter's own spelling of these differs from torch. A graph that was not vetted has that spelling.
_RESPELT = ("div.Tensor_mode", "div.Scalar_mode", "floor_divide", "remainder", "upsample_nearest")
_EXACT_FACTORS = {1, 2, 4, 8, 16, 32}


def operator_key(operator: Any, first: torch.Tensor) -> tuple[str, str]:
    """Returns an operator's key in TRUSTED: its name, and the kind of `first`, its first tensor or else its result."""
    _, name, overload = str(operator).split(".")
    return f"{name}.{overload}" if name == "repeat_interleave" else name, _KINDS.get(first.dtype, "byte")


def objection(key: tuple[str, str]) -> str | None:
    """Returns why an operator keeps its model off ONNX Runtime, or None if it is trusted."""
    why = "its operator {} is not known to equal torch's on every {} value".format(*key)
    return None if key in TRUSTED else why


class _Vetting(private.TorchDispatchMode):
    """Objects to the first untrusted operator that the inputs reach."""

    def __init__(self, inputs: list[Any]) -> None:
        super().__init__()
        self.found: str | None = None
        self._varying = WeakIdKeyDictionary(dict.fromkeys(inputs, True))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given, made = list(tensors_in((args, kwargs))), list(tensors_in(result))
        if not self.found and made and any(tensor in self._varying for tensor in given):
            self._varying.update(dict.fromkeys(made, True))
            name, kind = operator_key(func, given[0])
            doubles = "nearest" in name and args[1] is None and set(args[2]) <= _EXACT_FACTORS
            if any(one in str(func) for one in _RESPELT) and not doubles:
                self.found = f"its operator {name} was exported inexactly; run cutline prepare again"
            else:
                self.found = objection((name if name.endswith("__") else name.rstrip("_"), kind))
        return result


def vet(bundle: Bundle) -> str | None:
    """Returns why the ONNX graph of a bundle from before this list cannot be trusted, or None if it can."""
    walker = WalkerBackend(bundle)
    whole = walker.part(bundle.inputs, bundle.graph.outputs)
    with torch.inference_mode():  # so that operators arrive whole, as they do in a trace
        inputs = [leaf.clone() for leaf in walker.example()]
        with _Vetting(inputs) as vetting:
            whole(inputs, [leaf.shape for leaf in inputs])
    return vetting.found
