"""Workers as processes: finding the app, signals and exits, and the supervisor."""
