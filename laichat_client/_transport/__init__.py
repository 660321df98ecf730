"""Reaching the server: settings, tokens, TLS, channels, unary calls and retries, and surviving fork and gevent."""
