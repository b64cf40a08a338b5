self-hosted-runner:
  labels: [linux.rhel96, linux.rhel96-cpu, linux.rhel96-rocm]
