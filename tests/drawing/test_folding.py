import pytest
import torch
from models import (
    REAL_MODELS,
    first_graph,
    gpt2,
    leaf,
    lstm,
    many_losses,
    resnet50,
    snapshot_of,
    tangle,
)
from torch import nn

import gradviz
from gradviz.scene.marks import Text
from gradviz.scene.page import ROOT, Scene
from gradviz.scene.place import place
from gradviz.scene.repeats import Repeat, find_repeats
from gradviz.scene.view import View, opened_groups


def cards(graph, **options):
    """The boxes on show that are not open frames."""
    scene = Scene(graph)
    opened = opened_groups(scene, View(**options))
    return [b for key in (ROOT, *opened) for b in scene.page(key).boxes if b.key not in opened]


def titles(graph, **options):
    return [box.title for box in cards(graph, **options)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("xabcabcabcy", [Repeat(1, 3, 3)]),
        ("aaaa", [Repeat(0, 1, 4)]),
        ("abbbabbbabbb", [Repeat(0, 4, 3)]),
        ("ababab-cdcdcd", [Repeat(0, 2, 3), Repeat(7, 2, 3)]),
        ("abcdefg", []),
    ],
)
def test_repeats(text, expected):
    assert find_repeats(text, [1] * (len(text) + 1), lambda _: True) == expected


def test_a_repeat_is_cut_at_its_narrowest_seam():
    widths = [1 if letter == "b" else 2 for letter in "abcabcabcabca"]
    assert find_repeats("abcabcabcabc", widths, lambda _: True) == [Repeat(1, 3, 3)]


def test_of_equally_narrow_seams_a_repeat_takes_those_that_reach_its_end():
    assert find_repeats("xcabcabcabc", [1] * 12, lambda _: True) == [Repeat(2, 3, 3)]


def test_a_small_graph_is_not_folded():
    assert len(cards(first_graph())) == 5


def test_gpt2_shows_as_its_author_thinks_of_it():
    graph = snapshot_of(gpt2, 48)
    assert {"wte EmbeddingBackward0", "h × 48", "lm_head"} <= set(titles(graph))
    assert {"attn", "mlp", "h.1 … h.9", "h.40 … h.47"} <= set(titles(graph, open="h.0"))
    assert "c_attn" in titles(graph, open=["transformer.h.47.attn"])


def test_layers_fold_by_repetition_when_nothing_is_named():
    assert [box.times for box in cards(gradviz.snapshot(gpt2(12)[0])) if box.times > 1] == [12]


def test_resnet_shows_its_stages():
    assert sum(title.startswith("stages.") for title in titles(snapshot_of(resnet50))) == 4


def test_an_unrolled_cell_is_one_body_many_times():
    cell, state = nn.RNNCell(2, 2), torch.zeros(1, 2)
    for _ in range(400):
        state = cell(torch.ones(1, 2), state)
    graph = gradviz.snapshot(state.sum(), names=dict(cell.named_parameters()))
    loop, total = Scene(graph).page(ROOT).boxes
    assert (loop.times, total.title) == (400, "SumBackward0")


def test_a_shared_layer_is_one_loop_also_when_only_its_first_call_casts_the_weights():
    net = nn.ModuleDict({"layer": nn.TransformerEncoderLayer(8, 2, 8), "head": nn.Linear(8, 2)})
    with gradviz.record(net) as rec, torch.autocast("cpu", torch.bfloat16):
        h = torch.ones(3, 2, 8, requires_grad=True)
        for _ in range(4):
            h = net["layer"](h)
        net["head"](h).sum().backward()
    (loop,) = [box for box in cards(rec.graph) if box.times > 1]
    called = [node.id for node in rec.graph.nodes if (node.module or "").startswith("layer")]
    assert (loop.title, loop.nodes[1]) == ("layer × 4", called[-1] + 1)
    assert loop.nodes[0] <= called[0]


def test_a_checkpointed_model_opens_like_a_plain_one():
    _, net = gpt2()
    net.gradient_checkpointing_enable({"use_reentrant": False})
    with gradviz.record(net) as rec:
        net(tokens := torch.randint(100, (2, 16)), labels=tokens).loss.backward()
    assert {"h × 4", "recomputed in pass 1: transformer.h × 4"} <= set(titles(rec.graph))


def words_on(box):
    return [mark.text for mark in box.card.marks if isinstance(mark, Text)]


def test_a_list_of_unlike_layers_says_how_many_it_has():
    stages = [box for box in cards(snapshot_of(resnet50)) if box.title.startswith("stages.")]
    counts = [words_on(box)[2].partition(",")[0] for box in stages]
    assert counts == ["3 modules", "4 modules", "6 modules", "3 modules"]


def test_a_frozen_parameter_goes_by_its_name_within_the_module():
    net = nn.ModuleDict({"norm": nn.LayerNorm(5).requires_grad_(False)})
    with gradviz.record(net) as rec:
        net["norm"](torch.ones(5, requires_grad=True)).sum().backward()
    (norm,) = [box for box in cards(rec.graph) if "LayerNorm" in box.title]
    assert {"weight, shape 5", "bias, shape 5"} <= set(words_on(norm))


def test_an_input_keeps_its_card_outside_the_module_that_uses_it():
    net = nn.Sequential(*(nn.Linear(2, 2) for _ in range(8)))
    x = torch.ones(1, 2, requires_grad=True)
    assert titles(gradviz.snapshot(net(x), model=net, names={"x": x}))[0] == "x AccumulateGrad"


def many_outputs():
    return [leaf(1.0).exp() if k % 3 else leaf(1.0) for k in range(300)], None


EVERY_SHAPE = [*REAL_MODELS, tangle, many_losses, many_outputs]


@pytest.mark.parametrize("named", [True, False], ids=["named", "bare"])
@pytest.mark.parametrize("build", EVERY_SHAPE)
def test_first_screen_is_readable_and_no_group_is_crowded(build, named):
    outputs, model = build()
    graph = gradviz.snapshot(outputs, model=model if named else None)
    scene = Scene(graph)
    assert len(cards(graph)) <= 40
    assert place(scene.page, opened_groups(scene, View())).width <= 1400
    assert max(len(scene.page(key).boxes) for key in scene.every_key()) <= 40


@pytest.mark.parametrize("build", EVERY_SHAPE)
def test_with_all_open_every_node_is_a_card_or_a_chip(build):
    graph = snapshot_of(build)
    shown = cards(graph, open="all")
    own_cards = [box.nodes[0] for box in shown]
    chips = {node for box in shown for node in box.leaves}
    assert sorted([*own_cards, *chips]) == list(range(len(graph.nodes)))
    assert sum(box.saved_bytes for box in shown) == graph.saved_bytes


@pytest.mark.parametrize(
    ("options", "error", "says"),
    [
        ({"open": "cel"}, ValueError, "no module 'cel'.*Did you mean cell"),
        ({"open": 3}, TypeError, "open should be a module path"),
        ({"theme": "blue"}, ValueError, "one of auto, light, dark"),
        ({"height": 10}, ValueError, "200 pixels or more"),
        ({"depth": 2}, TypeError, "depth= is not a view option"),
    ],
)
def test_bad_view_options(options, error, says):
    with pytest.raises(error, match=says):
        gradviz.show(snapshot_of(lstm), **options)


def test_a_hand_written_norm_folds_into_its_module():
    class RMSNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(4))

        def forward(self, x):
            return self.weight * (x * (x.pow(2).mean(-1, True) + 1e-6).rsqrt())

    net = nn.ModuleDict({"first": nn.Linear(4, 4), "norm": RMSNorm(), "last": nn.Linear(4, 4)})
    graph = gradviz.snapshot(nn.Sequential(*net.values())(torch.ones(1, 4)), model=net)
    modules = [node.module for node in graph.nodes if not node.is_leaf]
    assert modules == ["first"] * 2 + ["norm"] * 6 + ["last"] * 2
