"""The data of online reinforcement learning: the model's own answers, and their rewards."""
