# Table 7(a): no 16×16 pooling level in the first two stages.
_base_ = "./fpn_mlt-mlp_4xb2-40k_cityscapes-512x1024.py"

model = dict(backbone=dict(pool_sizes=((1, 2, 4, 8), (1, 2, 4, 8), (1, 2, 4, 8), (1, 2, 4))))
