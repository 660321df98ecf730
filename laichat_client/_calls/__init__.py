"""The service's calls, and what is built from them: history, context, replies and participants."""
