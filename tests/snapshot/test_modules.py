import re

import torch
from models import encoder, gpt2, lenet, resnet50, snapshot_of
from torch import nn

import gradviz


def placed(graph):
    return [(node.op, node.module) for node in graph.nodes if not node.is_leaf]


def test_ops_get_their_modules_and_shapes():
    net = nn.ModuleDict({"enc": nn.Linear(3, 7), "act": nn.Tanh(), "head": nn.Linear(7, 2)})
    loss = nn.Sequential(*net.values())(torch.ones(5, 3)).sum(dim=-1)
    graph = gradviz.snapshot(loss, model=net)
    ops = [node for node in graph.nodes if node.op not in ("AccumulateGrad", "TBackward0")]
    assert [(node.module, node.outputs[0].shape) for node in ops] == [
        ("enc", (5, 7)),
        ("act", (5, 7)),
        ("head", (5, 2)),
        (None, (5,)),
    ]


def test_parameter_names_alone_place_the_layers():
    loss, net = lenet()
    graph = gradviz.snapshot(loss, names=dict(net.named_parameters()))
    assert [module for op, module in placed(graph) if op == "AddmmBackward0"] == [
        "fc1",
        "fc2",
        "fc3",
    ]
    assert {module for op, module in placed(graph) if op == "ReluBackward0"} == {None}


def test_a_tied_weight_is_one_leaf_in_two_modules():
    graph = snapshot_of(gpt2)
    assert placed(graph)[0] == ("EmbeddingBackward0", "transformer.wte")
    assert ("MmBackward0", "lm_head") in placed(graph)
    loss, net = gpt2()
    as_variable = placed(gradviz.snapshot(loss, names={"net": net}))
    assert all(module for _, module in as_variable[:-3])  # one call of `net`, not two
    assert "lm_head.weight" not in [node.name for node in graph.nodes]


def test_inference_never_names_a_module_that_an_op_ran_outside_of():
    """The oracle is a recording, which sees the real calls."""
    for build in (gpt2, resnet50, encoder, lenet):
        loss, net = build()
        inferred = placed(gradviz.snapshot(loss, model=net))
        with gradviz.record() as rec:
            loss, net = build()
        real = [(op, (module or "").removeprefix("net")[1:]) for op, module in placed(rec.graph)]
        assert [op for op, _ in inferred] == [op for op, _ in real]
        wrong = [
            (op, guess, truth)
            for (op, guess), (_, truth) in zip(inferred, real, strict=True)
            # Attention uses out_proj's weights without calling it.
            if guess and not f"{truth}.".startswith(f"{guess.removesuffix('.out_proj')}.")
        ]
        assert wrong == []


def test_frozen_parameters_place_their_ops_too():
    _, net = gpt2()
    net.requires_grad_(False).transformer.wpe.requires_grad_()
    with gradviz.record(net) as rec:
        loss = net(torch.randint(100, (2, 16))).logits.sum()

    def layers(graph):
        return [(op, module) for op, module in placed(graph) if re.match("Addmm|Mm|Native", op)]

    inferred = layers(gradviz.snapshot(loss, model=net))
    assert inferred == layers(rec.graph)
    assert inferred[-1] == ("MmBackward0", "lm_head")  # its weight's first name is wte's


def test_frozen_parameters_in_one_buffer_are_not_told_apart():
    net = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    for layer, weight in zip(net, torch.ones(2, 2, 2), strict=True):
        layer.weight = nn.Parameter(weight, requires_grad=False)
    graph = gradviz.snapshot(net(torch.ones(1, 2, requires_grad=True)), model=net)
    assert placed(graph) == [("MmBackward0", None)] * 2


def test_a_norm_that_adds_one_to_its_weight_keeps_all_its_ops():
    net = nn.ModuleDict({"fc": nn.Linear(3, 3), "norm": nn.RMSNorm(3)})
    h = net["fc"](torch.ones(2, 3))
    normed = h * h.square().mean(-1, keepdim=True).rsqrt() * (1 + net["norm"].weight)
    modules = [module for _, module in placed(gradviz.snapshot(normed.sum(), model=net))]
    assert modules == ["fc"] * 2 + ["norm"] * 6 + [None]
