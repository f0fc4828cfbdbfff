# mmseg has no PVT, so this config trains mmdet's PVT backbone with the paper's recipe.
_base_ = "./fpn_mlt_4xb2-80k_cityscapes-512x1024.py"

_file = "https://github.com/whai362/PVT/releases/download/v2/pvt_tiny.pth"  # as in mmdet's RetinaNet
model = dict(
    backbone=dict(
        _delete_=True,
        type="mmdet.PyramidVisionTransformer",
        num_layers=[2, 2, 2, 2],
        init_cfg=dict(type="Pretrained", checkpoint=_file),
    ),
    neck=dict(in_channels=[64, 128, 320, 512]),
    decode_head=dict(channels=128),  # gives the paper's 17.0 M parameters
)
