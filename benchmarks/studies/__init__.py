"""Small experiments behind single claims of the docs."""
