"""Findings, tables, plots and HTML, from datasets alone."""
