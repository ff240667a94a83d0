"""Fresh interpreters, for what a test cannot show in its own."""

import os
import subprocess
import sys


def python(*arguments, **environment):
    """Runs a fresh interpreter that finds the same modules, and returns the finished process."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


def printed(script, **environment):
    result = python("-c", script, **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()
