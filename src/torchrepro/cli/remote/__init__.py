"""`--on HOST`: send a command to another host through `ssh/`, follow it, and bring its records back."""
