"""How the parts of this package say that a model is no decoder."""


class Refusal(Exception):
    """The message is the cause, as a clause. The source adds the recipe's key and what to do instead."""
