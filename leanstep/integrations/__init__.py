"""leanstep inside other libraries' trainers. Each module needs its library, and is imported by name."""
