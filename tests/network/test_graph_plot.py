import matplotlib.pyplot as plt
import networkx as nx
import pytest

from skmbm.plot import plot_graph


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_arrows_point_down_and_labels_do_not_overlap():
    graph = nx.gn_graph(15, seed=0)
    graph.add_edges_from([(14, 0), (13, 1)])
    ax = plot_graph(nx.relabel_nodes(graph, "column {}".format))
    ax.figure.canvas.draw()
    y_by_label = {text.get_text(): text.get_position()[1] for text in ax.texts}
    assert all(y_by_label[f"column {a}"] > y_by_label[f"column {b}"] for a, b in graph.edges)
    boxes = [text.get_window_extent() for text in ax.texts]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 15


def test_any_model_with_a_graph_is_drawn_on_the_given_axes():
    class Model:
        def to_networkx(self):
            graph = nx.Graph([("$a^$", "b", {"weight": 2.0}), ("b", 3, {"weight": 0.5})])
            graph.add_node("alone")
            return graph

    _, ax = plt.subplots()
    assert plot_graph(Model(), highlight=["b"], ax=ax) is ax
    ax.figure.canvas.draw()  # "$a^$" is not valid mathtext
    assert [text.get_text() for text in ax.texts] == ["$a^$", "b", "3", "alone"]
    assert ax.lines[0].get_linewidth() > ax.lines[1].get_linewidth()
    colors = [text.get_bbox_patch().get_facecolor() for text in ax.texts]
    assert colors[0] == colors[2] != colors[1]


@pytest.mark.parametrize("graph_class", [nx.Graph, nx.DiGraph])
def test_one_node(graph_class):
    assert len(plot_graph(nx.empty_graph(1, graph_class)).texts) == 1


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="301 nodes"):
        plot_graph(nx.empty_graph(301))
    with pytest.raises(ValueError, match="'typo', which is not a node"):
        plot_graph(nx.path_graph(2), highlight="typo")
