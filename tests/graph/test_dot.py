"""`Graph.dot()`, as Graphviz itself reads it."""

import json
import shutil
import subprocess
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest

import oarlock as ol
from tests.graph.tables import trainer_of

pytestmark = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")


class Negate(ol.OpHandle):
    def run(self, x):
        return -x


def rendered(graph, form):
    done = subprocess.run(
        ["dot", f"-T{form}"], input=graph.dot(), capture_output=True, encoding="utf-8", check=True
    )
    assert not done.stderr
    return done.stdout


def read(graph):
    """The nodes of each frame by its label, and each edge's two labels and its style."""
    parsed = json.loads(rendered(graph, "json0"))
    objects = parsed["objects"]
    frames = {o["label"]: [objects[n] for n in o["nodes"]] for o in objects if "nodes" in o}
    labels = [o["label"].replace("\\N", o["name"]) for o in objects]
    return frames, Counter(
        (labels[e["tail"]], labels[e["head"]], e["style"]) for e in parsed["edges"]
    )


def fills(frames):
    return {label: {node["fillcolor"] for node in nodes} for label, nodes in frames.items()}


def two_stages(params, x):
    with ol.stage(0):
        h = np.tanh(x @ params["w"])
    with ol.stage(1):
        return np.sum(np.exp(h))


def test_each_device_has_a_colour_of_its_own_in_every_graph():
    def fn(x, stages):
        for stage in stages:
            with ol.stage(int(stage, 16)):
                x = np.tanh(x) + 1
        return x

    with ol.Simulator(12) as sim:
        pipe = ol.Pipeline(sim, fn)
        pipe(np.ones(2), "0123456789ab")
        every = fills(read(pipe.graph)[0])
        pipe(np.ones(2), "52")
        some = fills(read(pipe.graph)[0])
    assert list(every) == [device.name for device in sim.devices]
    assert all(len(colours) == 1 for colours in every.values())
    assert len(set().union(*every.values())) == 12
    assert some == {name: every[name] for name in ("cpu:2", "cpu:5")}


def test_edges_follow_the_values_and_are_bold_between_devices(sim):
    pipe = ol.Pipeline(sim, two_stages, {"w": np.eye(2)})
    pipe(np.ones((3, 2)))
    frames, edges = read(pipe.graph)
    assert {name: [node["label"] for node in nodes] for name, nodes in frames.items()} == {
        "cpu:0": ["MatMul", "tanh"],
        "cpu:1": ["exp", "sum"],
    }
    assert "np.exp(h)" in frames["cpu:1"][0]["tooltip"]
    assert sorted(edges.elements()) == [
        ("MatMul", "tanh", "solid"),
        ("exp", "sum", "solid"),
        ("sum", "result", "solid,bold"),
        ("tanh", "exp", "solid,bold"),
        ("w", "MatMul", "solid"),
        ("x", "MatMul", "solid"),
    ]


def test_backward_ops_are_round(sim):
    trainer = trainer_of(sim, two_stages, {"w": np.eye(2)})
    trainer.step(np.ones((3, 2)))
    nodes = [node for frame in read(trainer.graph)[0].values() for node in frame]
    square = [node["label"] for node in nodes if "rounded" not in node["style"]]
    assert square == ["MatMul", "tanh", "exp", "sum"]
    assert len(nodes) > len(square)


def test_a_graph_that_is_not_placed_is_framed_by_the_stages_that_it_will_have():
    graph = ol.Graph()
    x = graph.input("x")
    first, second = graph.add(Negate(), [x], stage=0), graph.add(Negate(), [x], stage=2)
    graph.add(Negate(), [second])
    graph.order(first, second)
    frames, edges = read(graph)
    assert {label: len(nodes) for label, nodes in frames.items()} == {"stage 0": 1, "stage 2": 2}
    assert edges["Negate", "Negate", "dashed"] == 1


@pytest.mark.parametrize(
    "name", ['a"]; b -> c [x="', "ends in \\", "\\N \\l \\G", "<b>&amp;</b>", "{a|b} é 語"]
)
def test_a_user_s_text_stays_text(name):
    graph = ol.Graph()
    graph.add(type(name, (Negate,), {})(), [graph.input(name)])
    picture = ElementTree.fromstring(rendered(graph, "svg"))
    texts = [element.text for element in picture.iter("{http://www.w3.org/2000/svg}text")]
    assert sorted(texts) == sorted(["stage 0", name, name])


def test_what_cannot_be_printed_is_left_out():
    graph = ol.Graph()
    graph.add(Negate(), [graph.input("a\0b\x1bc\ud800d")])
    assert list(read(graph)[1]) == [("a b c d", "Negate", "solid")]
