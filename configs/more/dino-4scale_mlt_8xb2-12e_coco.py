# Not in the paper, and never trained: its settings are a starting point. See docs/drop-in.md.
_base_ = "mmdet::dino/dino-4scale_r50_8xb2-12e_coco.py"
custom_imports = dict(imports=["mlt_mm"])

model = dict(
    backbone=dict(
        _delete_=True,
        type="MLT",
        out_indices=(1, 2, 3),
        drop_path_rate=0.1,
        norm_eval=True,
        norm_cfg=dict(type="SyncBN"),
    ),
    neck=dict(in_channels=[256, 512, 1024]),
)

exif = "apply"  # as mmdet does
# Transforms read from `_base_` carry `_scope_`, so they build even if another toolbox is the default scope.
test_dataloader = dict(dataset=dict(pipeline=_base_.test_pipeline))
val_evaluator = dict(type="mlt_mm.metrics.detection.CocoMetric")
test_evaluator = dict(type="mlt_mm.metrics.detection.CocoMetric")

optim_wrapper = dict(constructor="MLTOptimWrapperConstructor")  # keeps DINO's backbone lr_mult=0.1
total_batch = dict(size=16, gpus=8)  # the effective batch size, on any number of GPUs

default_hooks = dict(pretrained=dict(type="MLTPretrainedHook"))
