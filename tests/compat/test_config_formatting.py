from mmengine.config import Config
from mmengine.config import config as config_module

from mlt_mm.compat.config_formatting import cache_config_formatting


def test_cache_formats_each_config_text_once(monkeypatch):
    formatted_texts = []
    monkeypatch.setattr(
        config_module, "FormatCode", lambda text, **options: (formatted_texts.append(text) or text, False)
    )
    with cache_config_formatting():
        texts = [Config(dict(value=value)).pretty_text for value in (1, 2, 1)]
    assert texts == ["value=1", "value=2", "value=1"]
    assert formatted_texts == texts[:2]
