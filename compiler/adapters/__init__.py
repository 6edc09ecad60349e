"""A recipe's adapters: where their files are, and what `mode: switch` adds to a compile."""
