"""Send a short message about a night by e-mail, or to Teams or Slack."""
