# Distills a public teacher into the backbone, on any directory of images. Not yet run at full scale.
# See docs/checkpoints.md.
_base_ = "mmpretrain::_base_/default_runtime.py"
custom_imports = dict(imports=["mlt_mm"])

model = dict(
    type="mlt_mm.distill.features.FeatureDistiller",
    backbone=dict(type="MLT"),
    teacher=dict(name="facebook/dinov2-small"),
)
# The student's normalization, as in every recipe that fine-tunes it. The teacher applies its own.
data_preprocessor = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], to_rgb=True)

train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="RandomResizedCrop", scale=224, backend="pillow", interpolation="bicubic"),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackInputs"),
]
train_dataloader = dict(
    batch_size=64,
    num_workers=5,
    persistent_workers=True,
    pin_memory=True,
    collate_fn=dict(type="default_collate"),
    sampler=dict(type="InfiniteSampler"),
    dataset=dict(
        type="mlt_mm.data.unlabelled.UnlabelledImages", data_root="data/images", pipeline=train_pipeline
    ),
)
default_num_workers = dict(train_dataloader=5)  # the tools replace this count to suit the machine

optim_wrapper = dict(
    constructor="MLTOptimWrapperConstructor",
    optimizer=dict(type="AdamW", lr=1e-3, betas=(0.9, 0.95), weight_decay=0.05),
    paramwise_cfg=dict(norm_decay_mult=0.0, bias_decay_mult=0.0),
    clip_grad=dict(max_norm=5.0),
)
# Iteration-based, because the directory may contain any number of images.
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, by_epoch=False, end=1000),
    dict(type="CosineAnnealingLR", eta_min=0.0, by_epoch=False),
]
train_cfg = dict(by_epoch=False, max_iters=100_000)
total_batch = dict(size=512, gpus=8)
auto_scale_lr = dict(enable=False, base_batch_size=512)

log_processor = dict(by_epoch=False)
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=2000, max_keep_ckpts=3))
