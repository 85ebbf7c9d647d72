"""The server: network front ends over one transport-independent dispatcher."""
