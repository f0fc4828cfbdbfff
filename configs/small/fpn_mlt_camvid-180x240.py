# The full-size Semantic FPN on CamVid's 11 classes, with frames reduced to 240×180. Takes minutes on a CPU.
_base_ = "../cityscapes/fpn_mlt_4xb2-80k_cityscapes-512x1024.py"

crop_size = (160, 224)
void = 11  # the ignore index
model = dict(
    data_preprocessor=dict(size=crop_size, seg_pad_val=void),
    decode_head=dict(num_classes=11, ignore_index=void),
)

train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations"),
    dict(type="RandomResize", scale=(240, 180), ratio_range=(1.0, 1.3), keep_ratio=True),
    dict(type="RandomCrop", crop_size=crop_size, ignore_index=void),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PhotoMetricDistortion"),
    dict(type="PackSegInputs"),
]
test_pipeline = [dict(type="LoadImageFromFile"), dict(type="LoadAnnotations"), dict(type="PackSegInputs")]
test_pipeline = [dict(step, _scope_="mmseg") for step in test_pipeline]  # builds under any default scope
tta_pipeline = None

classes = ("sky", "building", "pole", "road", "pavement", "tree", "sign", "fence", "car", "person", "cyclist")
_data = dict(type="BaseSegDataset", data_root="data/camvid", metainfo=dict(classes=classes))
_train = dict(img_path="images/train", seg_map_path="annotations/train")
_val = dict(img_path="images/val", seg_map_path="annotations/val")
train_dataloader = dict(
    batch_size=4,
    num_workers=0,
    persistent_workers=False,
    dataset=dict(data_prefix=_train, pipeline=train_pipeline, **_data),
)
val_dataloader = dict(
    num_workers=0, persistent_workers=False, dataset=dict(data_prefix=_val, pipeline=test_pipeline, **_data)
)
test_dataloader = val_dataloader
val_evaluator = dict(ignore_index=void)
test_evaluator = val_evaluator

optim_wrapper = dict(optimizer=dict(lr=5e-4))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, by_epoch=False, end=30),
    dict(type="PolyLR", power=0.9, by_epoch=False, begin=30),
]
train_cfg = dict(max_iters=500, val_interval=250)
total_batch = dict(size=4, gpus=1)
auto_scale_lr = dict(base_batch_size=4)
randomness = dict(seed=0)
default_hooks = dict(checkpoint=dict(interval=250, max_keep_ckpts=1))
