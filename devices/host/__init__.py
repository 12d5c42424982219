"""What this machine allows the process to use."""
