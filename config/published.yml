# Where --torch finds PyTorch's wheels, and what it installs beside them. docs/reference/config.md lists the keys.
releases: https://download.pytorch.org/whl
nights: https://download.pytorch.org/whl/nightly
# Most scripts use NumPy, and torch.compile needs setuptools. torch itself does not always ask for them.
packages: [numpy, pip, setuptools]
for_tests: [wheel/requirements.txt]
constraints:
  # The first releases of torchvision, and the latest of torchaudio, do not say which torch they are for.
  ">=1": [torchvision>=0.3]
  "<2.11": ["torchaudio=={version}"]
  "<2.3": [numpy<2, setuptools<70]
