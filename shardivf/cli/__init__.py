"""The `shardivf` command.

Every module here is imported at startup. Modules that load Numba or open sockets are therefore
imported inside the commands that need them, so that `--help` and client commands start quickly.
"""
