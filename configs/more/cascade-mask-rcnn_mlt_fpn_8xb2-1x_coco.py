# Not in the paper, and never trained: its settings are a starting point. See docs/drop-in.md.
_base_ = "mmdet::cascade_rcnn/cascade-mask-rcnn_r50_fpn_1x_coco.py"
custom_imports = dict(imports=["mlt_mm"])

model = dict(
    backbone=dict(
        _delete_=True, type="MLT", drop_path_rate=0.1, norm_eval=True, norm_cfg=dict(type="SyncBN")
    ),
    neck=dict(in_channels=[128, 256, 512, 1024]),
)

# mmdet's pipeline and metric, with faster subclasses that give identical results.
train_pipeline = _base_.train_pipeline
for __step in train_pipeline:
    if __step.type == "LoadAnnotations":
        __step.type = "mlt_mm.data.detection.LoadAnnotations"
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
# Transforms read from `_base_` carry `_scope_`, so they build even if another toolbox is the default scope.
test_dataloader = dict(dataset=dict(pipeline=_base_.test_pipeline))
val_evaluator = dict(type="mlt_mm.metrics.detection.CocoMetric")
test_evaluator = dict(type="mlt_mm.metrics.detection.CocoMetric")
exif = "apply"  # as mmdet does

# The optimizer of the paper's Mask R-CNN, in place of ResNet's SGD.
optim_wrapper = dict(
    constructor="MLTOptimWrapperConstructor",
    optimizer=dict(_delete_=True, type="AdamW", lr=1e-4, weight_decay=0.05),
    paramwise_cfg=dict(norm_decay_mult=0.0, bias_decay_mult=0.0),
)
total_batch = dict(size=16, gpus=8)  # the effective batch size, on any number of GPUs

default_hooks = dict(pretrained=dict(type="MLTPretrainedHook"))
