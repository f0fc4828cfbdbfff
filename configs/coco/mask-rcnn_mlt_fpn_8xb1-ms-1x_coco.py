_base_ = "mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py"
custom_imports = dict(imports=["mlt_mm"])

model = dict(
    backbone=dict(
        _delete_=True,
        type="MLT",
        drop_path_rate=0.1,
        # Pretrained BatchNorm statistics are frozen. From scratch, SyncBN trains them (one image per GPU).
        norm_eval=True,
        norm_cfg=dict(type="SyncBN"),
    ),
    neck=dict(in_channels=[128, 256, 512, 1024]),
)

train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="mlt_mm.data.detection.LoadAnnotations", with_bbox=True, with_mask=True),
    dict(type="RandomChoiceResize", scales=[(1333, short) for short in range(480, 801, 32)], keep_ratio=True),
    dict(type="RandomFlip", prob=0.5),
    dict(type="mlt_mm.data.detection.PackDetInputs"),
]
exif = "apply"  # as mmdet does
train_dataloader = dict(batch_size=1, dataset=dict(pipeline=train_pipeline))
# Transforms read from `_base_` carry `_scope_`, so they build even if another toolbox is the default scope.
test_dataloader = dict(dataset=dict(pipeline=_base_.test_pipeline))
val_evaluator = dict(type="mlt_mm.metrics.detection.CocoMetric")
test_evaluator = dict(type="mlt_mm.metrics.detection.CocoMetric")

optim_wrapper = dict(
    constructor="MLTOptimWrapperConstructor",
    optimizer=dict(_delete_=True, type="AdamW", lr=1e-4, betas=(0.9, 0.999), weight_decay=0.05),
    paramwise_cfg=dict(norm_decay_mult=0.0, bias_decay_mult=0.0),
)
total_batch = dict(size=8, gpus=8)  # the effective batch size, on any number of GPUs
auto_scale_lr = dict(base_batch_size=8)

default_hooks = dict(pretrained=dict(type="MLTPretrainedHook"))
