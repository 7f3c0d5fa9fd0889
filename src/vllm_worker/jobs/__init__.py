"""From a job's input to its output."""
