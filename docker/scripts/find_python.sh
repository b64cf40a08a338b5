#!/bin/sh
# Runs in an image that is not ours: call its Python with our arguments.
# The old system keeps torch in a conda environment that is not on PATH.
for prefix in /miniconda/envs/*; do
  for package in "$prefix"/lib/python*/site-packages/torch*; do
    if [ -e "$package" ]; then
      FOUND_PREFIX=$prefix exec "$prefix/bin/python" "$@"
    fi
  done
done
if ! command -v python >/dev/null; then
  echo "It has no python on PATH, and no environment with torch in /miniconda/envs." >&2
  exit 1
fi
exec python "$@"
