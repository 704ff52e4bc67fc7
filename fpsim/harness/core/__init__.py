"""What every operation and every source of evidence shares: calls, judges, findings and results."""
