# Semantic FPN for pairs of images and masks. See docs/custom-data.md.
_base_ = ["../cityscapes/fpn_mlt_4xb2-80k_cityscapes-512x1024.py", "./_schedule.py"]

# `steps` bounds the total iteration count.
data_template = dict(name="semantic_segmentation", epochs=50, steps=(1000, 160_000))

model = dict(data_preprocessor=dict(size="auto:crop"), decode_head=dict(num_classes="auto:num_classes"))

train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations"),
    dict(type="RandomResize", scale="auto:scale", ratio_range=(0.75, 1.5), keep_ratio=True),
    dict(type="mlt_mm.data.segmentation.RandomCrop", crop_size="auto:crop"),
    dict(type="RandomFlip", prob=0.5),
    dict(type="mlt_mm.data.segmentation.PhotoMetricDistortion"),
    dict(type="mlt_mm.data.segmentation.PackSegInputs"),
]
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="Resize", scale="auto:scale", keep_ratio=True),
    dict(type="LoadAnnotations"),
    dict(type="PackSegInputs"),
]
test_pipeline = [dict(step, _scope_="mmseg") for step in test_pipeline]  # builds under any default scope
tta_pipeline = None
_data = dict(
    _delete_=True,
    type="mlt_mm.data.pairs.BaseSegDataset",
    data_root="data/custom",
    metainfo="auto:metainfo",
    img_suffix="",
    reduce_zero_label="auto:reduce_zero_label",
    void_label="auto:void_label",
    binary_masks="auto:binary_masks",
)
_train = dict(
    data_prefix="auto:train_folders",
    seg_map_suffix="auto:train_mask_suffix",
    split_file="auto:train_split_file",
    skips_unlabeled="auto:train_skips_unlabeled",
    mask_colors="auto:train_mask_colors",
    part="auto:train_part",
)
_val = dict(
    data_prefix="auto:val_folders",
    seg_map_suffix="auto:val_mask_suffix",
    split_file="auto:val_split_file",
    skips_unlabeled="auto:val_skips_unlabeled",
    mask_colors="auto:val_mask_colors",
    part="auto:val_part",
)
train_dataloader = dict(
    batch_size=8,
    sampler=dict(type="DefaultSampler"),
    dataset=dict(pipeline=train_pipeline, **_train, **_data),
)
val_dataloader = dict(dataset=dict(pipeline=test_pipeline, **_val, **_data))
test_dataloader = val_dataloader

optim_wrapper = dict(optimizer=dict(lr=3e-4))
param_scheduler = _base_.schedule
train_cfg = _base_.loop
total_batch = dict(size=8, gpus=1)
auto_scale_lr = dict(base_batch_size=8)
log_processor = dict(by_epoch=True)
default_hooks = dict(
    logger=dict(interval=20, log_metric_by_epoch=True), checkpoint=dict(save_best="mIoU", **_base_.saving)
)
