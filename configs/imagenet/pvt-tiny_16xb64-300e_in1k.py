# Only mmdet has PVT, without the class token, so this averages the last feature map. The recipe is Swin's.
_base_ = "./swin-tiny_16xb64-300e_in1k.py"

model = dict(
    backbone=dict(
        _delete_=True, type="mmdet.PyramidVisionTransformer", num_layers=[2, 2, 2, 2], out_indices=(3,)
    ),
    neck=dict(_delete_=True, type="MLTClsNeck", in_channels=512),
    head=dict(in_channels=512),
)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={".pos_embed": dict(decay_mult=0.0)}))
