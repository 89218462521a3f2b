"""Turns the results files into the tables, figures and plots of the README and the docs."""
