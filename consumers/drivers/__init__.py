"""What brokers, stores and the runtime share for talking to a server."""
