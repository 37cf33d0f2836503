"""What a message is: its encodings, its identity and its outcomes. No I/O."""
