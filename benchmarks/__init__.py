"""Speed, size and memory, each as a ratio to a peer measured in the same run. Run one with `python -m`."""
