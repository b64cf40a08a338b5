# The outside services that torchrepro talks to, and only when a command asks.
github:
  server: https://github.com # GITHUB_SERVER_URL comes first
  api: https://api.github.com # GITHUB_API_URL comes first
