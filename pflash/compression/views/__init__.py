"""What the target is shown of a conversation."""
