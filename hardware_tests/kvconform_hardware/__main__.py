"""`python -m kvconform_hardware [cuda|npu] [pytest options]`: the hardware tests, and no others."""

import os
import sys
from pathlib import Path
from typing import NoReturn

from kvconform_hardware.pytest_plugin import TESTS

_SEARCH_SECONDS = 20


def main(options: list[str]) -> NoReturn:
    device = options.pop(0) if options and not options[0].startswith("-") else "cuda"
    if not any(o.startswith(("--kvconform-seconds", "--kvconform-examples")) for o in options):
        options.append(f"--kvconform-seconds={_SEARCH_SECONDS}")
    # Whatever pytest would find in this folder is the user's, and may need what is not installed.
    alone = [str(TESTS), "-c", os.devnull, f"--rootdir={Path.cwd()}", f"--confcutdir={TESTS}"]
    alone += ["-p", "no:cacheprovider"]
    hardware = ["-m", "hardware", f"--kvconform-device={device}", "-rfE", "--tb=short"]
    os.execv(sys.executable, [sys.executable, "-m", "pytest", *alone, *hardware, *options])


if __name__ == "__main__":
    main(sys.argv[1:])
