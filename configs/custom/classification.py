# A classifier for one directory of images per class. See docs/custom-data.md.
_base_ = ["../imagenet/mlt_8xb16-200e_in1k.py", "./_schedule.py"]

# `steps` bounds the total iteration count.
data_template = dict(name="classification", epochs=30, steps=(500, 200_000))

model = dict(head=dict(num_classes="auto:num_classes"), train_cfg=None)
data_preprocessor = dict(num_classes="auto:num_classes")

_resampling = dict(backend="pillow", interpolation="bicubic")
train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="RandomResizedCrop", scale="auto:crop", crop_ratio_range=(0.35, 1.0), **_resampling),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackInputs"),
]
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="ResizeEdge", scale="auto:resize", **_resampling),
    dict(type="CenterCrop", crop_size="auto:crop"),
    dict(type="PackInputs"),
]
test_pipeline = [dict(step, _scope_="mmpretrain") for step in test_pipeline]  # builds under any default scope
_data = dict(
    _delete_=True,
    type="mlt_mm.data.folders.CustomDataset",
    data_root="data/custom",
    metainfo="auto:metainfo",
    extensions="auto:extensions",
)
train_dataloader = dict(
    batch_size=32,
    dataset=dict(data_prefix="auto:train_folder", part="auto:train_part", pipeline=train_pipeline, **_data),
)
val_dataloader = dict(
    dataset=dict(data_prefix="auto:val_folder", part="auto:val_part", pipeline=test_pipeline, **_data),
)
test_dataloader = val_dataloader
val_evaluator = dict(topk=(1,))
test_evaluator = val_evaluator

optim_wrapper = dict(optimizer=dict(lr=3e-4))
param_scheduler = _base_.schedule
train_cfg = _base_.loop
total_batch = dict(size=32, gpus=1)
auto_scale_lr = dict(base_batch_size=32)
default_hooks = dict(
    logger=dict(interval=20),
    checkpoint=dict(save_best="accuracy/top1", **_base_.saving),
    pretrained=dict(type="MLTPretrainedHook"),
)
