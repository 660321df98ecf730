"""What the application and the agent call. This code runs on their threads."""
