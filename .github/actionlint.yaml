self-hosted-runner:
  labels: [linux.rhel96, linux.rhel96-cpu, linux.rhel96-rocm]

paths:
  .github/workflows/_project.yml:
    # GitHub's jobs have these, and actionlint 1.7.12 does not know them yet.
    ignore: ['property "workflow_(repository|sha)" is not defined']
