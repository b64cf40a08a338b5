# IREE's own packages come from --packages or --artifact-run.
artifacts: linux_x86_64_release_packages
env: {AMD_LOG_LEVEL: "1"}
external:
  repository: https://github.com/iree-org/iree-test-suites.git
  commit: c3b48ed923548e74b85329e201c12fe69cb1df2f
