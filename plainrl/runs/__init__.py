"""Open a run, rebuild its agent, and upgrade an old one."""
