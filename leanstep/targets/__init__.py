"""What the command line can plan: workload files, bare models, Hub models and scripts."""
