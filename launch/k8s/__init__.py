"""The Kubernetes objects that run a recipe."""
