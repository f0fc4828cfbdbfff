# The full-size classifier on Imagenette's ten classes, at 64×64. Takes minutes on a CPU.
_base_ = "../imagenet/mlt_8xb16-200e_in1k.py"

model = dict(head=dict(num_classes=10), train_cfg=None)
data_preprocessor = dict(num_classes=10)

train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="RandomResizedCrop", scale=64, crop_ratio_range=(0.35, 1.0), backend="pillow"),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackInputs"),
]
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="ResizeEdge", scale=72, backend="pillow"),
    dict(type="CenterCrop", crop_size=64),
    dict(type="PackInputs"),
]
test_pipeline = [dict(step, _scope_="mmpretrain") for step in test_pipeline]  # builds under any default scope
_data = dict(_delete_=True, type="CustomDataset", data_root="data/imagenette")
train_dataloader = dict(
    batch_size=50,
    num_workers=0,
    persistent_workers=False,
    dataset=dict(data_prefix="train", pipeline=train_pipeline, **_data),
)
val_dataloader = dict(
    num_workers=0, persistent_workers=False, dataset=dict(data_prefix="val", pipeline=test_pipeline, **_data)
)
test_dataloader = val_dataloader

optim_wrapper = dict(optimizer=dict(lr=1e-3))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, end=1, convert_to_iter_based=True),
    dict(type="CosineAnnealingLR", begin=1, eta_min=0.0, convert_to_iter_based=True),
]
train_cfg = dict(max_epochs=7)
total_batch = dict(size=50, gpus=1)
auto_scale_lr = dict(base_batch_size=50)
randomness = dict(seed=0)
default_hooks = dict(logger=dict(interval=20), checkpoint=dict(max_keep_ckpts=1))
