"""Conversion of an evaluator's metrics to the plain values that the API returns."""

from collections.abc import Mapping
from typing import Any


def convert_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return `metrics` with Python numbers and lists instead of tensors and numpy values."""
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in metrics.items()}
