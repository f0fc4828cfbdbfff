import errno
import os
from pathlib import Path

import pytest

from mlt_mm.utils.locks import LockHeldError, find_lock_owner, lock_file

from .helpers import lock_in_child_process


def test_lock_file_excludes_other_processes_until_owner_is_killed():
    path = Path("new/.lock")
    assert find_lock_owner(path) is None
    with lock_in_child_process(lock_file(path)) as pid:
        with pytest.raises(LockHeldError, match=f"process {pid} on"), lock_file(path):
            pass
        assert find_lock_owner(path).startswith(f"process {pid} on")
    assert find_lock_owner(path) is None
    with lock_file(path):
        pass


def test_lock_file_does_not_follow_symlink():
    Path("notes.txt").write_text("content")
    Path(".lock").symlink_to("notes.txt")
    with pytest.raises(OSError, match="symbolic links"), lock_file(Path(".lock")):
        pass
    assert Path("notes.txt").read_text() == "content"


def test_lock_file_warns_on_file_system_without_locks(monkeypatch):
    def raise_unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(os, "lockf", raise_unsupported)
    with pytest.warns(UserWarning, match="cannot be locked"), lock_file(Path(".lock")):
        assert find_lock_owner(Path(".lock")) is None
