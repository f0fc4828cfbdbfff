"""Semantic segmentation with MMSegmentation."""

SCOPE = "mmseg"
