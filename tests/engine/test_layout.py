import itertools
import math
import random

import pytest

from yafsdp.engine.layout import ALIGN, plan_layout


def test_random_layouts_cut_between_rows_and_lose_nothing():
    rng, part_counts = random.Random(0), set()
    for case in range(500):
        sizes = [0, 1, 2, 3, 7, 16, 33, 64, 100]
        shapes = tuple(
            tuple(rng.choices(sizes, k=rng.randint(0, 3))) for _ in range(rng.randint(1, 8))
        )
        if case >= 400:  # tall matrices of several widths, which are what needs parts
            shapes = tuple((rng.randint(100, 2000), 64 * rng.choice([3, 5, 7, 11])) for _ in shapes)
        layout = plan_layout(shapes, ranks := rng.choice([1, 2, 3, 5, 8, 64]))
        part_counts.add(len(layout.parts))
        assert all(numel % ALIGN == 0 for numel in layout.part_numels)
        assert all(offset % ALIGN == 0 for offset in layout.offsets)

        stretches = sorted([*zip(layout.offsets, layout.numels, strict=True), *layout.gaps])
        ends = list(itertools.accumulate(length for _, length in stretches))
        assert [start for start, _ in stretches] == [0, *ends[:-1]] and ends[-1] == layout.numel

        for index, shape in enumerate(shapes):
            bounds = layout.bounds(index)
            assert (bounds[0], bounds[-1]) == (0, shape[0] if shape else 1)
            for rank in range(ranks):
                piece = layout.piece(index, rank)
                rows = bounds[rank + 1] - bounds[rank]
                assert piece.stop - piece.start == rows * math.prod(shape[1:])
                # A gather puts each rank's share of a part in that part's own stretch.
                part = layout.parts[layout.part_of[index]]
                share = part.start * ranks + rank * (part.stop - part.start)
                first = layout.offsets[index] + bounds[rank] * math.prod(shape[1:])
                assert piece.stop == piece.start or share + piece.start - part.start == first
    assert part_counts >= {1, 2, 3}


@pytest.mark.parametrize(("hidden", "kv", "mlp"), [(4096, 1024, 14336), (8192, 1024, 28672)])
@pytest.mark.parametrize("ranks", [8, 64, 256])
def test_a_llama_3_block_needs_little_padding(hidden, kv, mlp, ranks):
    attention = [(hidden, hidden), (kv, hidden), (kv, hidden), (hidden, hidden)]
    shapes = (*attention, (mlp, hidden), (mlp, hidden), (hidden, mlp), (hidden,), (hidden,))
    layout = plan_layout(shapes, ranks)
    assert layout.numel < 1.02 * sum(layout.numels)


# Vocabulary, width, width of keys, width of the MLP, blocks, and whether attention has biases.
MODELS = {
    "llama2-7b": (32000, 4096, 4096, 11008, 32, False),
    "llama2-13b": (32000, 5120, 5120, 13824, 40, False),
    "llama3-70b": (128256, 8192, 1024, 28672, 80, False),
    "qwen2.5-7b": (152064, 3584, 512, 18944, 28, True),
}


@pytest.mark.parametrize("model", MODELS)
def test_a_whole_model_has_little_padding_on_up_to_512_ranks(model):
    vocabulary, hidden, kv, mlp, blocks, biases = MODELS[model]
    block = [(rows, hidden) for rows in (hidden, kv, kv, hidden, mlp, mlp)]
    block += [(hidden, mlp), (hidden,), (hidden,), *[(hidden,), (kv,), (kv,)] * biases]
    table = vocabulary, hidden
    units = [(table,), *[tuple(block)] * blocks, ((hidden,), table)]
    for ranks in (2**power for power in range(10)):
        layouts = [plan_layout(shapes, ranks) for shapes in units]
        weights = sum(sum(layout.numels) for layout in layouts)
        assert sum(layout.numel for layout in layouts) <= 1.02 * weights
