#!/usr/bin/env python3
from _launch import launch

launch("benchmarks.server_cpu")
