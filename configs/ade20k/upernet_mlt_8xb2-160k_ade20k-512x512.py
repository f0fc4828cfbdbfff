_base_ = [
    "mmseg::_base_/models/upernet_r50.py",
    "mmseg::_base_/datasets/ade20k.py",
    "../_base_/segmentation.py",
]

model = dict(
    pretrained=None,
    data_preprocessor=dict(size=(512, 512)),
    backbone=dict(_delete_=True, type="MLT", drop_path_rate=0.1, norm_cfg=dict(type="SyncBN")),
    decode_head=dict(in_channels=[128, 256, 512, 1024], num_classes=150, init_cfg=dict(type="MLTHeadXavier")),
    auxiliary_head=dict(in_channels=512, num_classes=150, init_cfg=dict(type="MLTHeadXavier")),
)

# mmseg's pipeline and metric, with faster subclasses. A pixel may differ by rounding.
train_pipeline = _base_.train_pipeline
for __step in train_pipeline:
    if __step.type in ("RandomCrop", "PhotoMetricDistortion", "PackSegInputs"):
        __step.type = f"mlt_mm.data.segmentation.{__step.type}"
val_evaluator = dict(type="mlt_mm.metrics.segmentation.IoUMetric")
test_evaluator = dict(type="mlt_mm.metrics.segmentation.IoUMetric")

train_dataloader = dict(batch_size=2, dataset=dict(pipeline=train_pipeline))
total_batch = dict(size=16, gpus=8)  # the effective batch size, on any number of GPUs
auto_scale_lr = dict(enable=False, base_batch_size=16)

train_cfg = dict(max_iters=160000, val_interval=16000)
default_hooks = dict(checkpoint=dict(interval=16000))
