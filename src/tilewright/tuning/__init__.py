"""The files of tuning: workloads, lists of shapes and the store of winners. Nothing here runs a kernel."""
