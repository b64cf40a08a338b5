# shellcheck shell=bash
# Starts the shell of `torchrepro shell`, with the failing command ready if there is one.
PS1='(torchrepro) \w \$ '
if [[ -n ${REPRO_COMMAND:-} ]]; then
  history -s "$REPRO_COMMAND"
  repro() { (cd "$REPRO_FOLDER" && eval "$REPRO_COMMAND \"\$@\""); }
  printf 'Type repro, or press Up, to run:\n  %s\n' "$REPRO_COMMAND"
fi
