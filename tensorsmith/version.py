"""The release number, which is part of every artifact's id and every cache key."""

VERSION = "0.1.0"
