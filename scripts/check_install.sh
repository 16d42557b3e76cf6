#!/usr/bin/env bash
# Installs the committed tree from a wheel and from a git URL, and runs the demo outside the checkout with each.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
PATH=$PATH:$checkout/.venv/uv/bin
temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
cd "$temporary_directory"
export UV_TOOL_DIR=$PWD/tools UV_TOOL_BIN_DIR=$PWD/bin NUMBA_CACHE_DIR=${NUMBA_CACHE_DIR:-$PWD/kernels}

git clone --quiet "$checkout" source
uv build --quiet --wheel --out-dir dist source
rm -rf source
for package in dist/segcrf-*.whl "git+file://$checkout"; do
  uv tool install --quiet --force --python "$(cat "$checkout/.python-version")" "$package"
  rm -rf segcrf-demo
  bin/segcrf demo >demo.log 2>&1 || { cat demo.log; exit 1; }
  test -s segcrf-demo/run/report.html
  echo "$package: $(grep 'mean IoU' demo.log)"
done
