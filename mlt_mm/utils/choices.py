"""The choices and defaults that both `mlt_mm.parsers` and the library use. This file imports nothing."""

BACKENDS = ("auto", "torch", "triton")
EXIF_CHOICES = ("apply", "ignore")
LAUNCHERS = ("none", "pytorch", "slurm", "mpi")
SPLITS = ("val", "test")
TOOLBOXES = ("mmpretrain", "mmdet", "mmseg")
CONFIG_SUFFIXES = (".py", ".json", ".yaml", ".yml")
PICKLE_SUFFIXES = (".pkl", ".pickle")
DOTTED_KEY_PATTERN = r"[^.\s]+(\.[^.\s]+)*"  # a key of --cfg-options
MIN_SCORE = 0.3  # of a drawn detection
DEFAULT_OVERLAP = 0.5  # of adjacent tiles

SWIN = "Swin-T"
BENCHMARK_PARTS = ("backbone", "steps", "inputs", "evaluation", "iterations", "sizes", "onnx")
MODES = ("inference", "training")
COMPILABLE_MODELS = ("MLT", SWIN)

# The keys of tables whose modules import torch or mmengine. tests/cli/test_parsers.py compares them.
ARCH_NAMES = ("tiny", "small", "base", "large")
BASELINE_NAMES = (SWIN, "PVTv2-B1", "ResNet-50", "ConvNeXt-T")
DATASET_NAMES = ("imagenet", "coco", "ade20k", "cityscapes")
PRECISIONS = ("fp32", "bf16")
RESULT_TABLE_NAMES = ("3", "4", "5a", "5b", "6a", "6b", "7a", "7b")
TABLE_FORMATS = ("markdown", "csv", "latex")

ALL_TABLE_NAMES = ("2", *RESULT_TABLE_NAMES, "fig1", "fig4b")
