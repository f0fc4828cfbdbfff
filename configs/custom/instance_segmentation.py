# Mask R-CNN for COCO JSON, YOLO polygons, Pascal VOC masks or instance-id masks. See docs/custom-data.md.
_base_ = ["../coco/mask-rcnn_mlt_fpn_8xb1-ms-1x_coco.py", "./_schedule.py"]

# `steps` bounds the total iteration count.
data_template = dict(name="instance_segmentation", epochs=24, steps=(500, 200_000))
exif = None

model = dict(
    roi_head=dict(
        bbox_head=dict(num_classes="auto:num_classes"), mask_head=dict(num_classes="auto:num_classes")
    )
)

train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="mlt_mm.data.detection.LoadAnnotations", with_bbox=True, with_mask=True),
    dict(type="RandomResize", scale="auto:scale", ratio_range=(0.7, 1.0), keep_ratio=True),
    dict(type="RandomFlip", prob=0.5),
    dict(type="mlt_mm.data.detection.PackDetInputs"),
]
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="Resize", scale="auto:scale", keep_ratio=True),
    dict(type="LoadAnnotations", with_bbox=True, with_mask=True),
    dict(type="PackDetInputs", meta_keys=("img_id", "img_path", "ori_shape", "img_shape", "scale_factor")),
]
test_pipeline = [dict(step, _scope_="mmdet") for step in test_pipeline]  # builds under any default scope
_data = dict(
    _delete_=True,
    type="mlt_mm.data.coco.CocoDataset",
    data_root="data/custom",
    metainfo="auto:metainfo",
    finds_images=True,
)
_train_subset = dict(ann_source="auto:train_source", part="auto:train_part")
_val_subset = dict(ann_source="auto:val_source", part="auto:val_part")
_train = dict(ann_file="auto:train_file", data_prefix="auto:train_images", **_train_subset)
_val = dict(ann_file="auto:val_file", data_prefix="auto:val_images", test_mode=True, **_val_subset)
train_dataloader = dict(batch_size=4, dataset=dict(pipeline=train_pipeline, **_train, **_data))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline, **_val, **_data))
test_dataloader = val_dataloader
val_evaluator = dict(ann_file="auto:val_path", classwise=True, **_val_subset)
test_evaluator = val_evaluator

optim_wrapper = dict(optimizer=dict(lr=2e-4), clip_grad=dict(max_norm=5.0))
param_scheduler = _base_.schedule
train_cfg = _base_.loop
total_batch = dict(size=4, gpus=1)
auto_scale_lr = dict(base_batch_size=4)
default_hooks = dict(logger=dict(interval=10), checkpoint=dict(save_best="coco/segm_mAP", **_base_.saving))
