"""`python -m shardivf`, which is equivalent to the `shardivf` command."""

from shardivf.cli.main import main

main()
