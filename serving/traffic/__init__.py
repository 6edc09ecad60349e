"""What recommender traffic needs around the engine: caches, a canary, breakers, exploration and mixed workers."""
