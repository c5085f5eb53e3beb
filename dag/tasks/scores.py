"""Reads the class scores or the embedding in a model's result, which may hold tensors or arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from dag.bundle.manifest import Meaning
from dag.graph.structure import flatten, leaf_names
from dag.values import to_numpy
from shared.errors import BadInput

MIN_SCORE = 0.5  # as in Hugging Face's pipeline


def named_tensors(output: Any) -> dict[str, Any]:
    leaves, structure = flatten(output, arrays=True)
    return {name: leaves[index] for index, name in leaf_names(structure).items()}


def main_tensor(output: Any, meaning: Meaning | None = None) -> Any:
    """Returns the output tensor that holds the answer, or else the first."""
    named = named_tensors(output)
    return named.get((meaning and meaning.output) or "", next(iter(named.values()), None))


def probabilities(values: Any, meaning: Meaning, axis: int = 1) -> np.ndarray:
    """Applies the model's softmax or sigmoid, unless it has none or has applied it itself."""
    values = to_numpy(values).astype(float)
    if meaning.scored or meaning.scoring == "none":
        return values
    if meaning.scoring == "sigmoid":
        return 0.5 + 0.5 * np.tanh(values / 2)
    with np.errstate(invalid="ignore"):
        grown = np.exp(values - values.max(axis, keepdims=True))
        return np.nan_to_num(grown / grown.sum(axis, keepdims=True))


def class_scores(output: Any, meaning: Meaning, both_sides: bool = False) -> np.ndarray:
    """Returns probabilities of shape (batch, classes), or a segmenter's (batch, classes, height, width).

    One logit scores two classes, no and yes, if it has two labels or `both_sides` asks for them.
    """
    values = to_numpy(main_tensor(output, meaning))
    if meaning.task != "segmentation":
        values = values.reshape(
            (len(values), -1) if values.ndim > 1 else (-1, meaning.classes or values.size)
        )
    scores = probabilities(values, meaning)
    if scores.shape[1] == 1 and (both_sides or len(meaning.labels or ()) == 2):
        return np.concatenate([1 - scores, scores], 1)
    return scores


def embedding_in(output: Any, meaning: Meaning, mask: np.ndarray | None = None) -> np.ndarray | None:
    """Returns one sample's vector, pooled and normalised as its bundle says. It is None for a batch or bare tokens."""
    values = to_numpy(main_tensor(output, meaning)).astype(np.float32)
    if values.ndim > 1 and len(values) != 1:
        return None
    if meaning.pooling and values.ndim == 3:
        tokens = values[0] if mask is None else values[0][np.ravel(mask) != 0]
        if len(tokens) > (most := meaning.max_tokens or len(tokens)):
            raise BadInput(
                f"The text has {len(tokens):,} tokens, and the model's publisher embeds at most {most:,}. "
                f"Truncate the text, as tokenizer(text, truncation=True, max_length={most}) does."
            )
        pooled = {"cls": tokens[0], "mean": tokens.mean(0), "max": tokens.max(0), "lasttoken": tokens[-1]}
        values = np.concatenate([pooled[mode] for mode in meaning.pooling])
    elif any(size != 1 for size in values.shape[2:]):
        return None
    vector = values.ravel()
    length = max(np.linalg.norm(vector), np.float32(1e-12)) if meaning.normalised else 1
    return (vector / length)[: meaning.dimensions]


def chosen(scores: np.ndarray, meaning: Meaning) -> np.ndarray:
    """Returns a mask of the `class_scores` that the model says yes to."""
    if meaning.scoring == "sigmoid" and (meaning.task != "classification" or scores.shape[1] == 1):
        return scores >= MIN_SCORE
    return np.arange(scores.shape[1]).reshape(-1, *[1] * (scores.ndim - 2)) == scores.argmax(1)[:, None]


def ranked(row: np.ndarray) -> list[int]:
    """Returns the indices of the values, from the largest down."""
    return np.argsort(-row, kind="stable").tolist()
