"""A run's one clock. The command reads it before the slow imports, since they count against `--minutes`."""

import time

now = time.monotonic
