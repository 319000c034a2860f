"""Has another server write the replies. It gets shortened messages, and applies its own template and tool parser."""
