"""`manage.py semel`, and a `flush` that knows of semel's tables."""
