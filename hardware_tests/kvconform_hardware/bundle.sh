#!/usr/bin/env bash
# kvconform's hardware tests, for a machine with no network.
#
#   ./run [cuda|npu] [pytest options]
#
# It uses $PYTHON (default: python3), which needs torch, pytest, hypothesis and transformers.
# It installs nothing, and writes kvconform-out/hardware-evidence.json in the working directory.
set -euo pipefail
bundle=$(dirname "$0")
python=${PYTHON:-python3}
source "$bundle/built-for"

"$python" - "$BUILT_FOR" <<'CHECK' || exit 2
import importlib.util, platform, sys

here = f"--python {sys.version_info[0]}.{sys.version_info[1]} --machine {platform.machine()}"
if here != sys.argv[1]:
    sys.exit(f"This bundle was made with {sys.argv[1]}. Make it again with {here}.")
for name in ("torch", "numpy", "pytest", "hypothesis", "transformers"):
    if not importlib.util.find_spec(name):
        sys.exit(f"{sys.executable} has no {name}. Set PYTHON to one that has.")
CHECK

packages=$(mktemp -d)
trap 'rm -rf "$packages"' EXIT
tar -xzf "$bundle/packages.tar.gz" -C "$packages"
export KVCONFORM_COMMIT PYTHONPATH=$packages${PYTHONPATH:+:$PYTHONPATH}
"$python" -m kvconform_hardware "$@"
