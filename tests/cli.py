"""Runs the command line as a user does."""

import os
import subprocess
import sys


def run(*arguments, stdin=b"", **environment):
    command = [sys.executable, "-m", "streamtap", *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, env=os.environ | environment)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert "Traceback" not in done.stderr
    return done
