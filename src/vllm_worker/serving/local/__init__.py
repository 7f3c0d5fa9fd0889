"""RunPod's platform on loopback, for local runs, tests and benchmarks."""
