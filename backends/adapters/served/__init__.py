"""The attention layers of serving engines, driven as their model runners do, on any backend in their registries."""
