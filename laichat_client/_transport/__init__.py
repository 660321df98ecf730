"""Reaching the server: settings, tokens, TLS, connections, and the one loop that retries calls.

A **call** is one request as its caller sees it. It may take several **tries**, and passes down through these files:

    transport    retries it, for as long as its ``scope`` allows and ``status`` finds the error worth it
    pool         picks the client's shared connection, and replaces that if it has gone bad
    connection   makes one try on one gRPC channel, and turns gRPC's errors into the SDK's

A stream skips the first two. Each has a ``Connection`` of its own, and its subscription does the reconnecting.
"""
