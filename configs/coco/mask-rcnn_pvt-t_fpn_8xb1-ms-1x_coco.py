# Section 4.2 changes only the backbone.
_base_ = "./mask-rcnn_mlt_fpn_8xb1-ms-1x_coco.py"

_file = "https://github.com/whai362/PVT/releases/download/v2/pvt_tiny.pth"  # as in mmdet's RetinaNet
model = dict(
    backbone=dict(
        _delete_=True,
        type="PyramidVisionTransformer",
        num_layers=[2, 2, 2, 2],
        init_cfg=dict(type="Pretrained", checkpoint=_file),
    ),
    neck=dict(in_channels=[64, 128, 320, 512]),
)
