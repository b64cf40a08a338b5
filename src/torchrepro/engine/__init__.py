"""Where steps run: podman or the host, with GPUs and the registry."""
