"""Between a user's request and the engine: options, the session, and the state of each request."""
