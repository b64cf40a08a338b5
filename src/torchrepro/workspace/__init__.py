"""What the commands of one invocation share: options, config, engine, upstream, commit, GPUs and secrets."""
