"""All that differs between Windows and POSIX in the Python code. For C, see system.h."""

import sys

if sys.platform == "win32":
    from cysinga._utils.system.windows import *  # noqa: F403
else:
    from cysinga._utils.system.posix import *  # noqa: F403
