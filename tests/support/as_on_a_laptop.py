"""Runs `vllm-worker` with only what Windows has: python as_on_a_laptop.py PLATFORM ARGUMENT...

The libraries are imported first, as they choose their own code by the system. The worker's code then finds none of
Unix's modules and functions.
"""

import asyncio  # noqa: F401
import importlib
import os
import signal
import sys

LIBRARIES = "filelock httpx2 huggingface_hub.hf_api jinja2 prometheus_client pydantic_settings rich.console yaml"
UNIX_MODULES = "fcntl grp pwd resource termios tty pty syslog"
UNIX_FUNCTIONS = """fork register_at_fork getuid geteuid setsid killpg mkfifo pread posix_fadvise statvfs uname
    sched_getaffinity O_DIRECT O_NONBLOCK O_NOFOLLOW WNOHANG"""

for name in LIBRARIES.split():
    importlib.import_module(name)
importlib.import_module("concurrent.futures.thread")
sys.modules |= dict.fromkeys(UNIX_MODULES.split())
for name in UNIX_FUNCTIONS.split():
    if hasattr(os, name):
        delattr(os, name)
for name in ("SIGKILL", "SIGHUP", "SIGCHLD", "SIGQUIT"):
    delattr(signal, name)

cli = importlib.import_module("vllm_worker.cli")
cli.sys = type(sys)("sys")
vars(cli.sys).update(vars(sys), platform=sys.argv[1])
sys.exit(cli.main(sys.argv[2:]))
