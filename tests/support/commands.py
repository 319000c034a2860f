import io
from contextlib import redirect_stderr, redirect_stdout
from subprocess import CompletedProcess
from unittest import mock

from pflash_tools.main import main


def run_in_process(*arguments):
    """The pflash command, without the seconds that a new process spends on importing PyTorch."""
    command, out, errors = ["pflash", *map(str, arguments)], io.StringIO(), io.StringIO()
    with mock.patch("sys.argv", command), redirect_stdout(out), redirect_stderr(errors):
        status = main()
    return CompletedProcess(command, status, out.getvalue(), errors.getvalue())
