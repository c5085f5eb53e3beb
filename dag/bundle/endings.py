"""Follows the operators that lead to an output, to tell logits from probabilities. Names are torch's or ONNX's."""

from __future__ import annotations

from typing import NamedTuple

SOFTMAX, LOG_SOFTMAX, SIGMOID, LINEAR = "softmax", "logsoftmax", "sigmoid", "linear"

_SYNONYMS = {"expit": SIGMOID} | dict.fromkeys(
    ["gemm", "addmm", "matmul", "mm", "conv", "conv1d", "conv2d"], LINEAR
)
_INVERSES = {(LOG_SOFTMAX, "exp"): SOFTMAX, (SOFTMAX, "log"): LOG_SOFTMAX}
# After these, logits are still logits, and probabilities still probabilities.
_NEUTRAL = """
    view viewas reshape reshapeas flatten unflatten squeeze unsqueeze permute transpose t contiguous clone detach get
    to type typeas float double half bfloat16 cpu cast castlike identity dropout
    getitem select narrow slice gather indexselect split chunk unbind cat stack
    mean reducemean max amax reducemax clamp clip interpolate resize
    adaptiveavgpool1d adaptiveavgpool2d avgpool2d averagepool globalaveragepool adaptivemaxpool2d maxpool2d maxpool
""".split()  # noqa: SIM905
_KEEP_LOGITS = ("add", "radd", "sub", "mul", "rmul", "div", "truediv")  # a bias, a temperature, an ensemble


class Ending(NamedTuple):
    """The last operator that changed what a tensor's values mean, such as a softmax."""

    operator: str = ""
    layer: str = ""  # the name of the last weight or layer on the way

    def then(self, operator: str) -> Ending:
        """Returns the ending of the tensor that `operator` makes from this one."""
        name = operator.lower().removeprefix("special_").replace("_", "")
        if name in _NEUTRAL or (self.operator == LINEAR and name in _KEEP_LOGITS):
            return self
        return self._replace(operator=_INVERSES.get((self.operator, name)) or _SYNONYMS.get(name, name))
