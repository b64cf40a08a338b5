# shellcheck shell=bash
# Starts the shell of `torchrepro shell`, with the failing command ready.
history -s "$REPRO_COMMAND"
repro() { (cd "$REPRO_FOLDER" && eval "$REPRO_COMMAND \"\$@\""); }
PS1='(torchrepro) \w \$ '
printf 'Type repro, or press Up, to run:\n  %s\n' "$REPRO_COMMAND"
