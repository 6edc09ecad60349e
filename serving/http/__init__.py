"""The HTTP server, and what the routes of every protocol share."""
