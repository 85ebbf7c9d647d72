"""The code that a worker process runs. It is private; the public interface is `shardivf`."""
