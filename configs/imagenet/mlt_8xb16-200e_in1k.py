_base_ = [
    "mmpretrain::_base_/models/swin_transformer/tiny_224.py",  # for its head, loss, Mixup and CutMix
    "mmpretrain::_base_/datasets/imagenet_bs64_swin_224.py",
    "mmpretrain::_base_/default_runtime.py",
]
custom_imports = dict(imports=["mlt_mm"])

model = dict(
    backbone=dict(_delete_=True, type="MLT", out_indices=(3,), drop_path_rate=0.1),
    neck=dict(_delete_=True, type="MLTClsNeck", in_channels=1024),
    head=dict(in_channels=1024),
)

# mmpretrain's own tools add these three settings. Setting them here applies them under any launcher.
_loader = dict(collate_fn=dict(type="default_collate"), persistent_workers=True, pin_memory=True)
train_dataloader = dict(batch_size=16, **_loader)
val_dataloader = dict(**_loader)
# Transforms read from `_base_` carry `_scope_`, so they build even if another toolbox is the default scope.
test_dataloader = dict(dataset=dict(pipeline=_base_.test_pipeline), **_loader)

optim_wrapper = dict(
    constructor="MLTOptimWrapperConstructor",
    optimizer=dict(type="AdamW", lr=1e-4, betas=(0.9, 0.999), weight_decay=0.05),
    paramwise_cfg=dict(norm_decay_mult=0.0, bias_decay_mult=0.0),
    clip_grad=dict(max_norm=5.0),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=1e-3, end=20, convert_to_iter_based=True),
    dict(type="CosineAnnealingLR", eta_min_ratio=0.01, begin=20),
]
train_cfg = dict(by_epoch=True, max_epochs=200, val_interval=1)
val_cfg = dict()
test_cfg = dict()
total_batch = dict(size=128, gpus=8)  # the effective batch size, on any number of GPUs
auto_scale_lr = dict(enable=False, base_batch_size=128)

default_hooks = dict(checkpoint=dict(max_keep_ckpts=3))
