from mlt_mm.checkpoint.pretrained_sources import (
    drop_pretrained_sources,
    list_backbone_configs,
    list_pretrained_sources,
)
from mlt_mm.utils.config_tree import walk_dicts


def create_model_config():
    def create_init(checkpoint):
        return dict(type="Pretrained", checkpoint=checkpoint)

    return dict(
        pretrained="legacy.pth",
        init_cfg=[dict(type="Constant", val=1), create_init("model.pth")],
        backbone=dict(init_cfg=create_init("backbone.pth"), pretrained=None),
        neck=dict(init_cfg=create_init("neck.pth")),
    )


def test_list_pretrained_sources_covers_selected_modules():
    model, expected = create_model_config(), ["model.pth", "backbone.pth", "legacy.pth"]
    assert list_pretrained_sources(list_backbone_configs(model)) == expected
    assert sorted(list_pretrained_sources(walk_dicts(model))) == sorted([*expected, "neck.pth"])
    assert list_pretrained_sources(list_backbone_configs({})) == []


def test_drop_pretrained_sources_keeps_other_initializers():
    model = create_model_config()
    drop_pretrained_sources(model)
    assert (model["pretrained"], model["init_cfg"]) == (None, [dict(type="Constant", val=1)])
