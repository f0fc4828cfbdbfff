_base_ = ["../cityscapes/fpn_mlt_4xb2-80k_cityscapes-512x1024.py", "./_narrow.py"]

classes = ("road", "traffic light", "traffic sign", "sky", "person", "car")
model = dict(
    data_preprocessor=dict(size=(96, 128)),
    backbone=_base_.narrow_mlt,
    neck=dict(in_channels=_base_.widths, out_channels=32),
    decode_head=dict(in_channels=[32] * 4, channels=32, num_classes=len(classes)),
)

_train = dict(metainfo=dict(classes=classes), pipeline=_base_.segmentation_train_pipeline)
_test = dict(metainfo=dict(classes=classes), pipeline=_base_.segmentation_test_pipeline)
train_dataloader = dict(batch_size=4, num_workers=0, persistent_workers=False, dataset=_train)
val_dataloader = dict(num_workers=0, persistent_workers=False, dataset=_test)
test_dataloader = val_dataloader

optim_wrapper = dict(optimizer=dict(lr=3e-3))
param_scheduler = _base_.short_schedule
train_cfg = dict(max_iters=300)
total_batch = dict(size=4, gpus=1)
auto_scale_lr = dict(base_batch_size=4)
randomness = dict(seed=0)
