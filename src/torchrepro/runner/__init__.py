"""Run steps, judge how they ended, and keep the record."""
