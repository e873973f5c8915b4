"""What surrounds the step: epochs, progress, saving and resuming."""
