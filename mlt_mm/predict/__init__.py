"""Inference with a trained model on unlabeled images. docs/deploy.md has examples."""

from ..tasks.classification.prediction import Classification
from ..tasks.detection.prediction import Detections
from ..tasks.prediction import Failure, Prediction
from ..tasks.segmentation.prediction import Segmentation
from .predictor import Predictor

__all__ = ["Classification", "Detections", "Failure", "Prediction", "Predictor", "Segmentation"]
