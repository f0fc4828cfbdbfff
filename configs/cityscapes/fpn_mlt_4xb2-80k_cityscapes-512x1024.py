_base_ = [
    "mmseg::_base_/models/fpn_r50.py",
    "mmseg::_base_/datasets/cityscapes.py",
    "../_base_/segmentation.py",
]

model = dict(
    pretrained=None,
    data_preprocessor=dict(size=(512, 1024)),
    backbone=dict(_delete_=True, type="MLT", drop_path_rate=0.1, norm_cfg=dict(type="SyncBN")),
    neck=dict(in_channels=[128, 256, 512, 1024]),
    # mmseg's default is 128 channels; 256 gives the parameter counts in the paper's Tables 5 and 7.
    decode_head=dict(channels=256, init_cfg=dict(type="MLTHeadXavier")),
)

# mmseg's pipeline and metric, with faster subclasses. A pixel may differ by rounding.
train_pipeline = _base_.train_pipeline
for __step in train_pipeline:
    if __step.type in ("RandomCrop", "PhotoMetricDistortion", "PackSegInputs"):
        __step.type = f"mlt_mm.data.segmentation.{__step.type}"
train_pipeline[0].type = "mlt_mm.data.images.LoadImageFromFile"
train_pipeline[1].type = "mlt_mm.data.masks.LoadAnnotations"
val_evaluator = dict(type="mlt_mm.metrics.segmentation.IoUMetric")
test_evaluator = dict(type="mlt_mm.metrics.segmentation.IoUMetric")

train_dataloader = dict(batch_size=2, dataset=dict(pipeline=train_pipeline))
total_batch = dict(size=8, gpus=4)  # the effective batch size, on any number of GPUs
auto_scale_lr = dict(enable=False, base_batch_size=8)
