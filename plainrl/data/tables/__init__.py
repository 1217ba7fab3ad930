"""Logs with a row for each step: CSV, spreadsheets, JSON lines and Parquet."""
