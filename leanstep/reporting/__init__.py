"""Explanations, findings, and the report's terminal and HTML forms."""
