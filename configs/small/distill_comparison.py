# The segmentation template with a narrow MLT and head, to compare initial weights. See docs/results.md.
_base_ = "../custom/semantic_segmentation.py"

_widths = [32, 64, 128, 256]
model = dict(
    backbone=dict(arch=dict(widths=_widths, depths=(1, 1, 2, 1)), compression_ratios=(1, 1, 2, 2)),
    neck=dict(in_channels=_widths, out_channels=48),
    decode_head=dict(in_channels=[48] * 4, channels=48),
)
train_dataloader = dict(num_workers=0)
val_dataloader = dict(num_workers=0)
test_dataloader = val_dataloader

# Only the last epoch is validated and saved, so the validation set selects nothing.
train_cfg = dict(val_interval=1000)
default_hooks = dict(checkpoint=dict(interval=1000))
