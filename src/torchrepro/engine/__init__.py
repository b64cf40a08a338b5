"""The engines that run steps (podman and the host engine), and what they need of the host: GPUs and network."""
