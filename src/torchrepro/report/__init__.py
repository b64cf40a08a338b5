"""Runs as pages, summaries and messages."""
