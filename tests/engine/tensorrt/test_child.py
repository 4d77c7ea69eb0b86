import os
import signal

import pytest

from trtq.engine.tensorrt.child import ChildHung, call_in_child


def read_standard_input(argument, send):
    return [os.path.samestat(os.fstat(0), os.stat(os.devnull)), os.read(0, 1).decode()]


def hang(argument, send):
    signal.pause()


def test_no_thread_waits_on_the_childs_standard_input():
    assert call_in_child(f"{__name__}:read_standard_input", None) == [True, ""]


def test_a_child_that_hangs_is_stopped():
    with pytest.raises(ChildHung, match="gave no answer in 1 s"):
        call_in_child(f"{__name__}:hang", None, timeout_s=1)
