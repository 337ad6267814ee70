"""Joins the records that the ranks have of each call."""
