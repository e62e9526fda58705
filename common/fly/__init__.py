"""The fly study: maps, connectomes, the rate engine and policies."""
