# mmpretrain's own TNT config augments with crops and flips only. This config uses its DeiT recipe.
_base_ = "./deit-small_4xb256-300e_in1k.py"

model = dict(
    backbone=dict(_delete_=True, type="TNT", arch="s", drop_path_rate=0.1),
    head=dict(type="LinearClsHead"),
)
train_dataloader = dict(batch_size=64)
total_batch = dict(size=1024, gpus=16)
