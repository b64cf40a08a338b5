"""Where steps run: podman or the host, with its GPUs and its network."""
