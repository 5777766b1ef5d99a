"""What every part shares: kernel compilation, threads, torch operators, files and argument checks."""
