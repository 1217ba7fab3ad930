"""Datasets: loading, converting and describing them."""
