"""The crash test: kill an app at every boundary, and see that it ends as if it had not been."""
