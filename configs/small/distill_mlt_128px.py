# The full-size backbone, distilled on 128×128 crops of any image directory. Takes minutes on a CPU.
_base_ = "../distill/distill_mlt_8xb64-100k.py"

train_pipeline = [
    dict(type="LoadImageFromFile"),
    # For a 240×180 image, these are about the scales that the CamVid config trains on.
    dict(type="RandomResizedCrop", scale=128, crop_ratio_range=(0.2, 0.6), backend="pillow"),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackInputs"),
]
train_dataloader = dict(
    batch_size=4,
    num_workers=0,
    persistent_workers=False,
    pin_memory=False,
    dataset=dict(pipeline=train_pipeline),
)

param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, by_epoch=False, end=30),
    dict(type="CosineAnnealingLR", eta_min=0.0, by_epoch=False),
]
train_cfg = dict(max_iters=1000)
total_batch = dict(size=4, gpus=1)
auto_scale_lr = dict(base_batch_size=4)
randomness = dict(seed=0)
default_hooks = dict(logger=dict(interval=20), checkpoint=dict(interval=250, max_keep_ckpts=1))
