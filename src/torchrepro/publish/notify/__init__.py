"""Notifications by e-mail, Teams and Slack."""
