"""Engines are built in forks of a process that has imported all that the builder needs.

Starting Python is most of a tiny build's time. A fork still has its own state, environment and
output, and may crash. The tests of `child.py`, and those that are not remote, start real processes.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import types
from unittest import mock

from trtq.engine.tensorrt import child
from trtq.engine.tensorrt.build import builder


def install():
    """Call it before the test has touched the driver or started a thread."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if not os.fork():
        ours.close()
        _serve(theirs)
    theirs.close()
    forking = types.SimpleNamespace(
        Popen=lambda command, stderr, env, **_: _Fork(ours, command[3:], stderr, env),
        PIPE=subprocess.PIPE,
    )

    def call_in_child(*arguments):
        with mock.patch.object(child, "subprocess", forking):
            return child.call_in_child(*arguments)

    builder.call_in_child = call_in_child


class _Fork:
    """As much of a Popen as `call_in_child` uses."""

    def __init__(self, channel, path, stderr, env):
        (reads, stdin), (stdout, writes) = os.pipe(), os.pipe()
        request = json.dumps([os.getcwd(), path, env]).encode()
        socket.send_fds(channel, [request], [reads, writes, stderr.fileno()])
        os.close(reads)
        os.close(writes)
        self.stdin, self.stdout = open(stdin, "wb"), open(stdout, "rb")  # noqa: SIM115
        self._channel, self._pid, self._status = channel, int(channel.recv(32)), None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stdin.close()
        self.stdout.close()

    def wait(self):
        if self._status is None:
            self._channel.send(b"wait")
            self._status = int(self._channel.recv(32))
        return self._status

    def kill(self):
        if self._status is None:
            os.kill(self._pid, signal.SIGKILL)


def _serve(channel):
    """One build at a time. It is reaped only when asked, so that its pid stays its own."""
    try:
        while True:
            request, descriptors, *_ = socket.recv_fds(channel, 1 << 18, 3)
            # This fails once the test has ended.
            folder, sys.path[:], environment = json.loads(request)
            if not (pid := os.fork()):
                for number, descriptor in enumerate(descriptors):
                    os.dup2(descriptor, number)
                os.chdir(folder)
                os.environ.clear()
                os.environ.update(environment)
                with open(0, closefd=False) as stdin, mock.patch("sys.stdin", stdin):
                    child.serve()
            for descriptor in descriptors:
                os.close(descriptor)
            channel.send(str(pid).encode())
            channel.recv(32)
            channel.send(str(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])).encode())
    finally:
        os._exit(1)
