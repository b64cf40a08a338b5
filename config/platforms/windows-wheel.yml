extends: windows
description: Last night's published Windows wheels, with no compile
wheel: {index: https://download.pytorch.org/whl/nightly/cu130}
image: {local: "windows-wheel:{sha}", tag: "windows_wheel_{sha7}"}
build: {free_space: 20g}
hud: {name: windows-wheel}
matrix:
  builds:
    py313-cu132: {wheel: {index: https://download.pytorch.org/whl/nightly/cu132}}
