import collections
import dataclasses
import threading

import pytest
import torch
from models import REAL_MODELS, first_graph, leaf, only, reachable, states

import gradviz


def edges_of(graph):
    return [(edge.producer, edge.consumer, edge.output, edge.argument) for edge in graph.edges]


def test_first_graph_has_its_nodes_in_forward_order_and_both_parallel_edges():
    graph = first_graph()
    assert [(node.id, node.op, node.name) for node in graph.nodes] == [
        (0, "AccumulateGrad", "x"),
        (1, "AddBackward0", "y"),
        (2, "MulBackward0", None),
        (3, "MulBackward0", "z"),
        (4, "MeanBackward0", "out"),
    ]
    assert edges_of(graph) == [(0, 1, 0, 0), (1, 2, 0, 0), (1, 2, 0, 1), (2, 3, 0, 0), (3, 4, 0, 0)]
    assert graph.nodes[4].outputs[0].value.values == (27,)


@pytest.mark.parametrize("build", REAL_MODELS)
def test_one_node_and_edge_for_each_of_torchs(build):
    loss, model = build()
    graph = gradviz.snapshot(loss, model=model)
    nodes = reachable(loss)
    assert collections.Counter(node.op for node in graph.nodes) == collections.Counter(
        type(node).__name__ for node in nodes
    )
    assert len(graph.edges) == sum(n is not None for node in nodes for n, _ in node.next_functions)
    assert all(edge.producer < edge.consumer for edge in graph.edges)


def test_attributes_read_as_they_were_typed():
    graph = gradviz.snapshot(torch.ones(2, 3, requires_grad=True).softmax(-1).sum((0, -1), True))
    assert only(graph, "SoftmaxBackward0").attributes == {"dim": "-1"}
    assert only(graph, "SumBackward1").attributes == {
        "dim": "(0, -1)",
        "keepdim": "True",
        "self_sizes": "(2, 3)",
    }


def test_each_output_of_a_node_has_its_slot_shape_and_name():
    head, tail = torch.ones(5, dtype=torch.float64, requires_grad=True).split([2, 3])
    graph = gradviz.snapshot(tail.sum() * head.sum(), names={"tail": tail})
    split = only(graph, "SplitWithSizesBackward0")
    assert [(o.shape, o.dtype, o.device, o.name) for o in split.outputs] == [
        ((2,), "float64", "cpu", None),
        ((3,), "float64", "cpu", "tail"),
    ]
    assert [edge.output for edge in graph.edges if edge.producer == split.id] == [1, 0]


def test_custom_function_shows_its_slots_and_what_it_put_on_ctx():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, mask):
            ctx.save_for_backward(x, mask)
            ctx.factor, ctx.stash = 3, torch.zeros(10)
            indices = x.argsort()
            ctx.mark_non_differentiable(indices)
            return x * 3, indices

    node = only(gradviz.snapshot(Scale.apply(leaf(1.0, 2.0), None)), "ScaleBackward")
    assert node.custom
    assert node.attributes == {"factor": "3"}
    assert states(node) == {
        "saved_tensors[0]": "live",
        "saved_tensors[1]": "empty",
        "ctx.stash": "live",
    }
    assert [output.shape for output in node.outputs] == [(2,), None]


def test_grad_none_zero_and_retained_are_told_apart():
    used, silenced, later = leaf(1.0), leaf(2.0), leaf(3.0)
    middle = used * 5 + silenced * 0
    middle.retain_grad()
    (middle * 2).sum().backward(retain_graph=True)
    names = {"used": used, "silenced": silenced, "later": later, "middle": middle}
    graph = gradviz.snapshot(middle + later, names=names)
    grads = {node.name: node.outputs[0].grad for node in graph.nodes if node.name}
    assert grads.pop("later") is None
    assert {name: grad.values for name, grad in grads.items()} == {
        "used": (10,),
        "silenced": (0,),
        "middle": (2,),
    }


@dataclasses.dataclass
class Heads:
    score: object
    box: object


Pair = collections.namedtuple("Pair", "score box")


@pytest.mark.parametrize(
    ("wrap", "names"),
    [
        (lambda a, b: {"score": a, "box": b}, ["score", "box"]),
        (Heads, ["score", "box"]),
        (Pair, ["score", "box"]),
        (lambda a, b: [a, b], ["outputs[0]", "outputs[1]"]),
        (
            lambda a, b: ({"k": [a, None]}, "text", torch.ones(1), b, a),
            ["outputs[0]['k'][0]", "outputs[3]"],
        ),
    ],
)
def test_containers_give_two_roots_that_share_one_leaf(wrap, names):
    w = leaf(1.0, 2.0)
    graph = gradviz.snapshot(wrap(w.sum(), w.tanh()))
    assert [graph.nodes[root.node].name for root in graph.roots] == names
    assert edges_of(graph) == [(0, 1, 0, 0), (0, 2, 0, 0)]


def test_a_container_that_holds_itself_ends():
    outputs = [leaf(1.0).exp()]
    outputs.append(outputs)
    assert len(gradviz.snapshot(outputs).nodes) == 2


def test_a_leaf_is_a_graph_alone_or_beside_its_results():
    w = leaf(1.0)
    assert [node.op for node in gradviz.snapshot(w).nodes] == ["AccumulateGrad"]
    assert [node.op for node in gradviz.snapshot([w, w.exp()]).nodes] == [
        "AccumulateGrad",
        "ExpBackward0",
    ]


def test_view_used_after_its_base_was_written_stays_in_order_and_keeps_its_name():
    base = leaf(1.0, 2.0, 3.0).clone()
    view = base[:2]
    base.mul_(2)
    graph = gradviz.snapshot((view * 3).sum(), names={"view": view, "base": base})
    assert [(node.op, node.name) for node in graph.nodes[2:]] == [
        ("MulBackward0", "base"),
        ("AsStridedBackward0", "view"),
        ("MulBackward0", None),
        ("SumBackward0", None),
    ]


def test_each_threads_work_stays_together():
    w, results = leaf(1.0), {}

    def work(op):
        results[op] = op(op(op(w)))

    for op in (torch.sin, torch.cos):
        thread = threading.Thread(target=work, args=[op])
        thread.start()
        thread.join()
    graph = gradviz.snapshot(results[torch.sin] + results[torch.cos])
    assert [node.op[:3] for node in graph.nodes] == ["Acc", *["Sin"] * 3, *["Cos"] * 3, "Add"]


def test_like_settings_are_spelled_apart_and_share_no_dict():
    x = torch.ones(2, requires_grad=True)
    alphas = [1, 1.0, 0.0, -0.0, 1]
    graph = gradviz.snapshot([x.add(x, alpha=alpha) for alpha in alphas])
    attributes = [node.attributes for node in graph.nodes[1:]]
    assert attributes == [{"alpha": repr(alpha)} for alpha in alphas]
    assert attributes[0] is not attributes[-1]
