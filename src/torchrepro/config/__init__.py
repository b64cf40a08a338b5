"""Read and check the platform, suite and service files of config/."""
