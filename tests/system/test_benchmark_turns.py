"""A benchmark's problem that fails costs only its own row."""

import os

from turns import take_turns


def prepare(name, folder):
    if name == "refused":
        raise ValueError("no such\nop")
    if name == "crashes":
        return lambda: os._exit(3)
    return lambda: {"is_cached": bool(os.environ["MIXR_CACHE"]), "has_folder": folder.is_dir()}


def test_each_problem_gets_a_row():
    assert dict(take_turns(["refused", "crashes", "fine"], prepare, jobs=2, seconds=120)) == {
        "refused": {"failed": "ValueError: no such op"},
        "crashes": {"failed": "its process died"},
        "fine": {"is_cached": False, "has_folder": True},
    }
