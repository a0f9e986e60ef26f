"""Kernel cases, and the reports and plots made from them."""
