# The outside services that torchrepro talks to, and only when a command asks.
github:
  server: https://github.com # GITHUB_SERVER_URL comes first
  api: https://api.github.com # GITHUB_API_URL comes first
crcr: # CRCR_CALLBACK_URL comes first
  callback: https://gwuj7w5coh4y4l66urspge6mnm0pwaxq.lambda-url.us-east-1.on.aws/github/callback
