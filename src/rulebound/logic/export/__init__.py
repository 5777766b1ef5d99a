"""A circuit as source text for other tools."""
