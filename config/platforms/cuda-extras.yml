# An example of the settings of upstream's own build job. Copy what you need into a platform of yours.
extends: cuda
description: CUDA for one architecture, with torchvision and vLLM at the commits that PyTorch pins.

image:
  local: "rhel9-pytorch-extras:{sha}"
  tag: "rhel9_6_pytorch_extras_git{sha7}_cuda13_0"
hud: # Empty, so that this platform is not sent to the HUD.

toolchain: {architecture: amd64}
build:
  env: {TORCH_CUDA_ARCH_LIST: "9.0"}
  packages:
    torchvision: {repository: "https://github.com/pytorch/vision.git", pin: .github/ci_commit_pins/vision.txt}
    vllm: {repository: "https://github.com/vllm-project/vllm.git", pin: .github/ci_commit_pins/vllm.txt}
  # sccache: {bucket: your-bucket, region: us-east-1}
limits: {memory: 120g, swap: 3g}
secrets:
  build: [AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY]
  tests: [HUGGING_FACE_HUB_TOKEN]
