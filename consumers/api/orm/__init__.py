"""A SQLAlchemy session that joins the handler's transaction."""
