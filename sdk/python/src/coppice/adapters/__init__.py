"""Coppice as the sandbox of an agent harness. Each adapter needs its harness installed."""
