# The classifier of the files in tests/released: 4 steps an epoch on the tests' 32 images.
_base_ = "../../configs/demo/imagenet.py"

model = dict(
    backbone=dict(
        arch=dict(widths=(8, 8, 16, 16), depths=(1, 1, 1, 1)),
        pool_sizes=((1, 2), (1,), (1,), (1,)),
        drop_path_rate=0.2,
    ),
    neck=dict(in_channels=16),
    head=dict(in_channels=16),
)
train_dataloader = dict(batch_size=8)
total_batch = dict(size=8, gpus=1)
auto_scale_lr = dict(base_batch_size=8)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, by_epoch=False, end=3),
    dict(type="CosineAnnealingLR", eta_min=0.0, by_epoch=False, begin=3),
]
train_cfg = dict(max_epochs=3)
default_hooks = dict(logger=dict(interval=1), checkpoint=dict(interval=1))
