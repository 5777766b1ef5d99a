"""What the user writes: stages, samplers and risk measures."""
