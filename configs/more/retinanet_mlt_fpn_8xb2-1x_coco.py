# Not in the paper, and never trained: its settings are a starting point. See docs/drop-in.md.
_base_ = "mmdet::retinanet/retinanet_r50_fpn_1x_coco.py"
custom_imports = dict(imports=["mlt_mm"])

model = dict(
    backbone=dict(
        _delete_=True, type="MLT", drop_path_rate=0.1, norm_eval=True, norm_cfg=dict(type="SyncBN")
    ),
    neck=dict(in_channels=[128, 256, 512, 1024]),
)

exif = "apply"  # as mmdet does
# Transforms read from `_base_` carry `_scope_`, so they build even if another toolbox is the default scope.
test_dataloader = dict(dataset=dict(pipeline=_base_.test_pipeline))
val_evaluator = dict(type="mlt_mm.metrics.detection.CocoMetric")
test_evaluator = dict(type="mlt_mm.metrics.detection.CocoMetric")

# The optimizer of the paper's Mask R-CNN, in place of ResNet's SGD.
optim_wrapper = dict(
    constructor="MLTOptimWrapperConstructor",
    optimizer=dict(_delete_=True, type="AdamW", lr=1e-4, weight_decay=0.05),
    paramwise_cfg=dict(norm_decay_mult=0.0, bias_decay_mult=0.0),
)
total_batch = dict(size=16, gpus=8)  # the effective batch size, on any number of GPUs

default_hooks = dict(pretrained=dict(type="MLTPretrainedHook"))
