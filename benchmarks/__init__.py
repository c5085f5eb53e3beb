"""Speed and memory targets. docs/benchmarks.md gives the method and the figures."""
