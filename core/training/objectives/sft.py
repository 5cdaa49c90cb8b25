"""Supervised fine-tuning: the loss of pre-training, on the answers of conversations."""

from yafsdp.data.layouts import CONVERSATIONS
from yafsdp.training.objectives.pretrain import NextToken


class SupervisedFineTuning(NextToken):
    layout = CONVERSATIONS


OBJECTIVE = SupervisedFineTuning
