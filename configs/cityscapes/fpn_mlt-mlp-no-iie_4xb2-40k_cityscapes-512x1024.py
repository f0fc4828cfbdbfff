# Table 6(b): without IIE.
_base_ = "./fpn_mlt-mlp_4xb2-40k_cityscapes-512x1024.py"

model = dict(backbone=dict(iie=False))
