"""What the target writes: steering it, and reading its reasoning and tool calls."""
