"""What an operator sees: logs, status, metrics and incident captures."""
