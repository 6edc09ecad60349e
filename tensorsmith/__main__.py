"""`python -m tensorsmith`."""

from tensorsmith.cli import main

main()
