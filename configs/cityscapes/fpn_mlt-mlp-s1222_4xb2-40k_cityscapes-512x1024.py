# Table 7(b): less compression in the last two stages.
_base_ = "./fpn_mlt-mlp_4xb2-40k_cityscapes-512x1024.py"

model = dict(backbone=dict(compression_ratios=(1, 2, 2, 2)))
