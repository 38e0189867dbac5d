"""The files that a running process reads or records: bundles, tuning entries and workloads."""
