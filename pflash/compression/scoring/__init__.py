"""How much each token of a prompt matters to its question."""
