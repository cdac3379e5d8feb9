"""The HTTP server. A request passes guard -> app -> dispatcher -> shard -> residents and store."""

import os

# ONNX Runtime uploads telemetry unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
