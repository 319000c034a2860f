"""`pflash train`: heads and probes for a frozen drafter."""
