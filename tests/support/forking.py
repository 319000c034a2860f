"""Runs our commands as forks of a process that has imported them, which saves each launch over a second.

    python forking.py SOCKET                      the parent of the forks; it ends with its standard input
    python forking.py SOCKET MODULE ARGUMENT...   stands in for `python -m MODULE ARGUMENT...`

The fork gets the stand-in's streams, folder, environment and signals, and the stand-in gets the fork's exit status.
"""

import json
import os
import runpy
import select
import signal
import socket
import sys


def stand_in(path, words):
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(path)
    socket.send_fds(connection, [json.dumps([words, os.getcwd(), dict(os.environ)]).encode()], [0, 1, 2])
    fork = int(connection.recv(16))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: os.kill(fork, number))
    status = int(connection.recv(16))
    return status if status >= 0 else 128 - status


def next_command(path):
    """Returns only in a fork, with the words to run."""
    import luce_server.main  # noqa: F401
    import pflash_tools.main  # noqa: F401

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(path)
        listener.listen()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        os.write(1, b"ready\n")
        while select.select([listener, 0], [], [])[0] == [listener]:
            with listener.accept()[0] as connection:
                if os.fork() == 0:
                    listener.close()
                    return _in_a_watched_fork(connection)
    sys.exit()


def _in_a_watched_fork(connection):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    message, streams, *_ = socket.recv_fds(connection, 1 << 20, 3)
    ended, alive = os.pipe()
    if fork := os.fork():
        try:
            os.close(alive)
            connection.send(b"%d" % fork)
            if connection in select.select([connection, ended], [], [])[0]:  # the stand-in was killed
                os.kill(fork, signal.SIGKILL)
            connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]))
        finally:
            os._exit(0)
    words, folder, environment = json.loads(message)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    return words


if __name__ == "__main__":
    if sys.argv[2:]:
        sys.exit(stand_in(sys.argv[1], sys.argv[2:]))
    sys.argv = next_command(sys.argv[1])
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
