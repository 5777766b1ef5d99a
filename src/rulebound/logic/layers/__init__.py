"""The modules that networks are built from. Each hardens itself."""
