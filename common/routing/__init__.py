"""Terrain routes: the exact planner and the learned planners."""
