"""Random training programs whose behaviour changes as they run. They use the public interface only."""
