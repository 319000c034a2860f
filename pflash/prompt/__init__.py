"""From messages to tokens, with byte offsets and roles."""
