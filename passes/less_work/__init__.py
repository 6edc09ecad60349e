"""Passes that leave work out and keep the answers. They run last, on a graph that is already quantized."""

from tensorsmith.passes.less_work.sharing import ShareInputs
from tensorsmith.passes.less_work.tokens import PADDING, UNREAD, SkipTokens

__all__ = ["PADDING", "UNREAD", "ShareInputs", "SkipTokens"]
