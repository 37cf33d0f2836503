"""Workers. A message passes `sources`, `pipeline`, `runner` and `committer`, as a `job`."""
