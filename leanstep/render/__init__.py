"""Shows a report. Reads nothing else."""
