"""What the commands share: running one, its flags, and its config file."""
