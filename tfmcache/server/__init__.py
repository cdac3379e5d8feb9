"""The HTTP server. A request passes guard -> app -> dispatcher -> shard -> residents and store."""
