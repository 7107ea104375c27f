"""A specdec or pytest that a test starts sees that test's processes, and no server of yours."""

import os
import sys
from importlib.util import find_spec

# A module, or a worker of xdist, and not in another environment.
if sys.orig_argv[1:2] in (["-m"], ["-u"]) and find_spec("psutil"):
    import psutil

    FIRST = psutil.pids()[0]  # psutil takes it for the root of all
    TEST = psutil.Process(int(os.environ["SPECDEC_TEST_PID"]))
    psutil.pids = lambda: [FIRST, *(process.pid for process in TEST.children(recursive=True))]
