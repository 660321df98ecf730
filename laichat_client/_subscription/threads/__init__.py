"""The threads of a subscription, and all waiting between them. ``driver`` shows how they fit together."""
