"""Running the target on token ids."""
