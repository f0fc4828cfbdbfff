"""The configs in configs/more, and reduced versions of them for CPU tests."""

from mmengine.config import Config

from mlt_mm.utils.config_tree import DATALOADER_KEYS, walk_dicts

from .helpers import ROOT, SMALL

MORE = {path.name.split("_mlt")[0]: path for path in sorted(ROOT.glob("configs/more/*.py"))}
METRICS = {
    "retinanet": "coco/bbox_mAP",
    "cascade-mask-rcnn": "coco/segm_mAP",
    "dino-4scale": "coco/bbox_mAP",
    "segformer": "mIoU",
    "mask2former": "mIoU",
}
_NARROW_BACKBONE_WIDTHS = {128: 8, 256: 16, 512: 24, 1024: 32}
_NARROW_MODEL_SETTINGS = dict(
    feedforward_channels=32,
    fc_out_channels=32,
    num_groups=4,
    num_heads=2,
    num_layers=2,
    stacked_convs=1,
    num_convs=1,
    num_queries=12,
    num_dn_queries=8,
    num=16,
    nms_pre=20,
    max_per_img=10,
    score_thr=0.0,
)
_SMALL_IMAGE_SIZES = dict(scale=(128, 96), size=(64, 64), crop_size=(64, 64))
_HEAD_WIDTH_KEYS = (
    "in_channels",
    "out_channels",
    "feat_channels",
    "conv_out_channels",
    "channels",
    "embed_dims",
)


def get_dataset_name(name):
    return "coco" if MORE[name].stem.endswith("coco") else "ade20k"


def create_narrow_config(name):
    """Return the config `name` with few channels and images of at most 128 pixels."""
    cfg = Config.fromfile(MORE[name])
    width = 256 if name == "dino-4scale" else 32  # mmdet hard-codes the query position width
    for node in walk_dicts(cfg.model):
        for key, value in node.items():
            if key == "in_channels" and isinstance(value, list):
                node[key] = [_NARROW_BACKBONE_WIDTHS[width] for width in value]
            elif key in _HEAD_WIDTH_KEYS:
                node[key] = width
            elif key in _NARROW_MODEL_SETTINGS and value is not None:
                node[key] = _NARROW_MODEL_SETTINGS[key]
        if "num_feats" in node:
            node["num_feats"] = width // 2
        if "oversample_ratio" in node:
            node["num_points"] = 256
    cfg.model.backbone.update(SMALL, drop_path_rate=0.0)
    for loader_key in DATALOADER_KEYS:
        cfg[loader_key].update(num_workers=0, persistent_workers=False)
    image_size_configs = [
        cfg.model.data_preprocessor,
        cfg.test_pipeline,
        cfg.get("tta_pipeline"),
        *map(cfg.get, DATALOADER_KEYS),
    ]
    for node in walk_dicts(image_size_configs):
        node.update({key: size for key, size in _SMALL_IMAGE_SIZES.items() if node.get(key)})
        if node.get("scales"):
            node["scales"] = [96 if isinstance(node["scales"][0], int) else (128, 96)]
    return cfg
