"""The pflash command. Its subcommands are public; its modules are private."""
