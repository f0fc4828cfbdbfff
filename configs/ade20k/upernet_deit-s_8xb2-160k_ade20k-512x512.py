_base_ = "mmseg::vit/vit_deit-s16_mln_upernet_8xb2-160k_ade20k-512x512.py"
custom_imports = dict(imports=["mlt_mm"])

# mmseg's ViT needs a manually converted checkpoint. mmpretrain's is the same network and has weight URLs.
_file = (
    "https://download.openmmlab.com/mmclassification/v0/deit/deit-small_pt-4xb256_in1k_20220218-9425b9bb.pth"
)
model = dict(
    pretrained=None,
    backbone=dict(
        _delete_=True,
        type="mmpretrain.VisionTransformer",
        arch="deit-small",
        img_size=512,
        out_indices=(2, 5, 8, 11),
        out_type="featmap",
        final_norm=False,
        drop_path_rate=0.1,
        init_cfg=dict(type="Pretrained", checkpoint=_file, prefix="backbone."),
    ),
    neck=None,  # gives the paper's 52 M parameters
)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={".ln": dict(decay_mult=0.0)}))
total_batch = dict(size=16, gpus=8)
