"""report.html and report.json, which describe a training run or a test."""

from .hooks import EvaluationReportHook, TrainingReportHook

__all__ = ["EvaluationReportHook", "TrainingReportHook"]
