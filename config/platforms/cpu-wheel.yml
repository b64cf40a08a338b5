extends: _wheel
description: Last night's published CPU wheel, with no compile.
wheel: {index: https://download.pytorch.org/whl/nightly/cpu}
image: {local: "torchrepro-cpu-wheel:{sha}", tag: "wheel_nightly_git{sha7}_cpu"}
default_categories: [cpu, inductor]
