"""Vision towers, from llama.cpp's projector files: what an image becomes in a prompt, and its embeddings."""
