"""Reaching the server: settings, tokens, TLS, connections, and the one loop that retries calls."""
