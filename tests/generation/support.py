"""A sampler for a model that has no tokenizer."""

from unittest import mock

from yafsdp.generation.decoding import Query
from yafsdp.generation.sampling import Sampler
from yafsdp.generation.vocabulary import Vocabulary


def sampler_of(model, ids=96, stops=(), known=None, free=2**40, **options):
    """It samples on the device of the model's weights, and in their dtype."""
    entries = {str(token): token for token in known or range(ids)}
    vocabulary = Vocabulary(mock.Mock(get_vocab=lambda: entries), stops)
    weight = next(model.parameters())
    return Sampler(model, vocabulary, ids, weight.device, weight.dtype, lambda: free, **options)


def queries_of(prompts, group=1):
    return [Query(prompt, at, n) for at, prompt in enumerate(prompts) for n in range(group)]
