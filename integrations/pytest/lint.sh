#!/usr/bin/env bash
# Checks the plugin's style and types, with the tools that deploy/fetch-checkers.sh fetches.
set -euo pipefail
cd "$(dirname "$0")"
PATH=${XDG_CACHE_HOME:-$HOME/.cache}/muster-checkers/conda/bin:$PATH
ruff check --no-cache .
ruff format --no-cache --check .
mypy --cache-dir /dev/null
