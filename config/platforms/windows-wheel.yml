extends: windows
description: Last night's published Windows wheels, with no compile
# {cuda} is the newest CUDA with nightly wheels, within the major version of the runners' toolkits.
wheel: {index: "https://download.pytorch.org/whl/nightly/{cuda}"}
image: {local: "windows-wheel:{sha}", tag: "windows_wheel_{sha7}"}
build: {free_space: 20g, expect: {cuda: "13"}}
hud: {name: windows-wheel}
matrix:
  builds:
    py312-cu130: null
    py313-cu132: null
    py312: {runner: [py312, cu130]}
    py313: {runner: [py313, cu132], env: {CUDA_VERSION: "13.2"}}
