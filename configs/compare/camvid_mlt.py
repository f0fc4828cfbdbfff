# A narrow Semantic FPN on CamVid at 128×96, from random weights.
# The other configs for this dataset change the backbone and the learning rate.
_base_ = "../small/fpn_mlt_camvid-180x240.py"

crop_size = (96, 128)
model = dict(
    data_preprocessor=dict(size=crop_size),
    neck=dict(out_channels=128),
    decode_head=dict(in_channels=[128] * 4, channels=128),
)

train_pipeline = _base_.train_pipeline
train_pipeline[2].scale = (128, 96)
train_pipeline[3].crop_size = crop_size
# The masks keep their size, and predictions are upsampled to it.
test_pipeline = _base_.test_pipeline
test_pipeline.insert(1, dict(type="Resize", scale=(128, 96), keep_ratio=True, _scope_="mmseg"))
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = dict(dataset=dict(pipeline=test_pipeline))

optim_wrapper = dict(optimizer=dict(lr=1e-3))
train_cfg = dict(max_iters=300, val_interval=300)
default_hooks = dict(
    logger=dict(interval=20), checkpoint=dict(interval=300), pretrained=dict(from_scratch=True)
)
