"""One module a source, each giving scenes; and tools for scene files."""
