# Shared by the configs of the released checkpoints, which must stay as they are.
widths = [8, 8, 16, 16]
tiny_mlt = dict(arch=dict(widths=widths, depths=(1, 1, 1, 1)), pool_sizes=((1, 2), (1,), (1,), (1,)))
tiny_fpn = dict(in_channels=widths, out_channels=8)
tiny_fpn_head = dict(in_channels=[8, 8, 8, 8], channels=8)
loader = dict(num_workers=0, persistent_workers=False)
hooks = dict(logger=dict(interval=1), checkpoint=dict(max_keep_ckpts=2))
