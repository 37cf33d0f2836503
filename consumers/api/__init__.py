"""What a handler's author touches, and the state of one attempt behind it."""
