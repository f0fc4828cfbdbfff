_base_ = ["../imagenet/mlt_8xb16-200e_in1k.py", "./_narrow.py"]

classes = ("sports car", "street sign", "traffic light", "ballplayer")
model = dict(
    backbone=_base_.narrow_mlt,
    neck=dict(in_channels=_base_.widths[-1]),
    head=dict(in_channels=_base_.widths[-1], num_classes=len(classes)),
    train_cfg=None,
)
data_preprocessor = dict(num_classes=len(classes))

train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="RandomResizedCrop", scale=64, crop_ratio_range=(0.6, 1.0)),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackInputs"),
]
test_pipeline = [dict(type=name, _scope_="mmpretrain") for name in ("LoadImageFromFile", "PackInputs")]
train_dataloader = dict(
    num_workers=0, persistent_workers=False, dataset=dict(classes=classes, pipeline=train_pipeline)
)
val_dataloader = dict(
    num_workers=0, persistent_workers=False, dataset=dict(classes=classes, pipeline=test_pipeline)
)
test_dataloader = val_dataloader
val_evaluator = dict(topk=(1,))
test_evaluator = val_evaluator

optim_wrapper = dict(optimizer=dict(lr=2e-3))
param_scheduler = _base_.short_schedule
train_cfg = dict(max_epochs=8)
total_batch = dict(size=16, gpus=1)
auto_scale_lr = dict(base_batch_size=16)
default_hooks = dict(logger=dict(interval=20), checkpoint=dict(interval=8))
randomness = dict(seed=0)
