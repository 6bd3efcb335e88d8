"""Launchers only start and watch processes. No request or token goes through one."""
