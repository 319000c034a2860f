"""One module per protocol. Each reads a body into a Request, and writes its Events."""
