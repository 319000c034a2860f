"""The HTTP server. Its command and routes are public; its modules are private."""
