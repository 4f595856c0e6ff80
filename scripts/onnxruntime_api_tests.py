#!/usr/bin/env python3
from _launch import launch

launch("tools.checks.onnxruntime_api")
