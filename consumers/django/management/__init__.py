"""The commands that semel adds to manage.py."""
