# Not in the paper, and never trained: its settings are a starting point. See docs/drop-in.md.
_base_ = "mmseg::mask2former/mask2former_r50_8xb2-160k_ade20k-512x512.py"
custom_imports = dict(imports=["mlt_mm", "mmdet.models"])  # in this order: mmdet imports mmcv's ops

model = dict(
    backbone=dict(_delete_=True, type="MLT", drop_path_rate=0.1, norm_cfg=dict(type="SyncBN")),
    decode_head=dict(in_channels=[128, 256, 512, 1024]),
)

# mmseg's pipeline and metric, with faster subclasses. A pixel may differ by rounding.
train_pipeline = _base_.train_pipeline
for __step in train_pipeline:
    if __step.type in ("RandomCrop", "PhotoMetricDistortion", "PackSegInputs"):
        __step.type = f"mlt_mm.data.segmentation.{__step.type}"
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_evaluator = dict(type="mlt_mm.metrics.segmentation.IoUMetric")
test_evaluator = dict(type="mlt_mm.metrics.segmentation.IoUMetric")

# Mask2Former's parameter groups. In custom_keys, "backbone" would put weight decay on MLT's norms.
optim_wrapper = dict(
    constructor="MLTOptimWrapperConstructor",
    paramwise_cfg=dict(
        _delete_=True,
        backbone_lr_mult=0.1,
        norm_decay_mult=0.0,
        custom_keys={name: dict(decay_mult=0.0) for name in ("query_embed", "query_feat", "level_embed")},
    ),
)
total_batch = dict(size=16, gpus=8)  # the effective batch size, on any number of GPUs

default_hooks = dict(pretrained=dict(type="MLTPretrainedHook"))
