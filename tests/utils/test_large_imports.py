import gc
import sys

import pytest

from grpo.utils.process import import_large


@pytest.mark.parametrize("own", [gc.enable, gc.disable, gc.freeze])
def test_the_collector_is_left_as_it_was(own, tmp_path, monkeypatch):
    (tmp_path / "large.py").write_text("import gc; paused = not gc.isenabled()")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        gc.unfreeze()
        own()
        import_large("large")
        with pytest.raises(ImportError):
            import_large("large.absent")
        assert sys.modules.pop("large").paused
        assert gc.isenabled() == (own is not gc.disable)
        assert any(each is sys.modules for each in gc.get_objects()) == (own is not gc.freeze)
    finally:
        gc.freeze()  # as conftest.py does
        gc.enable()
