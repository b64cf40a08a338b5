"""The engines that run steps, and what they need of the host: GPUs and network."""
