"""The Python API for training, testing and dataset checks. The commands in `mlt_mm.cli` call it too."""

from ..utils.errors import UsageError
from .check_data import DatasetError, DatasetReport, check_dataset
from .test import test_model
from .train import train_model
from .train_result import TrainResult

__all__ = [
    "DatasetError",
    "DatasetReport",
    "TrainResult",
    "UsageError",
    "check_dataset",
    "test_model",
    "train_model",
]
