# mmpretrain has no Performer, so the tokenizer uses full attention, as in its other T2T-ViTs.
_base_ = "mmpretrain::t2t_vit/t2t-vit-t-14_8xb64_in1k.py"
custom_imports = dict(imports=["mlt_mm"])

model = dict(
    backbone=dict(embed_dims=256, num_layers=12, layer_cfgs=dict(num_heads=4, feedforward_channels=512)),
    head=dict(in_channels=256),
)
train_dataloader = dict(collate_fn=dict(type="default_collate"), pin_memory=True)
test_dataloader = dict(dataset=dict(pipeline=_base_.test_pipeline))  # adds `_scope_` to each transform
total_batch = dict(size=512, gpus=8)
default_hooks = dict(checkpoint=dict(max_keep_ckpts=3))
