"""What the trainer does between the user and the step: choosing plans, and recovering."""
