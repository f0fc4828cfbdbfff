"""Object detection and instance segmentation with MMDetection."""

SCOPE = "mmdet"
