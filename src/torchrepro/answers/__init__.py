"""What a bisection found: its findings, the table of verdicts, and the answers stored with a night."""
