# The outside services that torchrepro talks to, and only when a command asks.
github:
  server: https://github.com # GITHUB_SERVER_URL overrides this
  api: https://api.github.com # GITHUB_API_URL overrides this
crcr: # CRCR_CALLBACK_URL overrides this
  callback: https://gwuj7w5coh4y4l66urspge6mnm0pwaxq.lambda-url.us-east-1.on.aws/github/callback
smtp: # For --notify-email. TORCHREPRO_SMTP_SERVER and so on override these. The password is TORCHREPRO_SMTP_PASSWORD
  security: starttls # or tls, or none
  # server: smtp.example.com:587
  # sender: ci@example.com
  # username: ci
