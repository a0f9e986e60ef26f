"""Readers of data sets, and the scenarios that cut them into tasks."""
