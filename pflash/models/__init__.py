"""Model files: reading, checking, loading, downloading and writing them."""
